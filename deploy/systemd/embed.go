// Package systemd gives the binary the package's early unit, which the DaemonSet's pod installs too.
package systemd

import _ "embed"

// RestoreUnit is the text of portguard-restore.service.
//
//go:embed portguard-restore.service
var RestoreUnit string
