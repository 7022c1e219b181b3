// Package bootunit keeps a node guarded from boot, although its pod starts long after its kubelet.
//
// The pod copies its binary into the state directory, and installs a unit that restores the saved policy before the
// network is up. The unit has a name of its own, so a packaged portguard and its units are left alone.
package bootunit

import (
	"fmt"
	"path/filepath"
	"strings"
	"unicode"

	"portguard/deploy/systemd"
)

const (
	restoreService = "portguard-boot.service"
	countService   = "portguard-boot-count.service"
	countTimer     = "portguard-boot-count.timer"

	unitDir = "etc/systemd/system"
)

var unitNames = []string{countTimer, countService, restoreService}

// links enables the units, as `systemctl enable` would.
var links = map[string]string{
	"sysinit.target.wants/" + restoreService: "../" + restoreService,
	"timers.target.wants/" + countTimer:      "../" + countTimer,
}

// Paths holds the two directories that the units use, as the host names them.
type Paths struct{ StateDir, BPFFS string }

func folderIn(stateDir string) string  { return filepath.Join(stateDir, "boot") }
func programIn(stateDir string) string { return filepath.Join(folderIn(stateDir), "portguard") }

const header = "# Written by portguard's pod, and removed when portguard is uninstalled from the cluster.\n"

// restoreText follows the package's unit. An empty value forgets what that has set.
const restoreText = `
# The same with the pod's binary and directories.
[Unit]
Documentation=
ConditionPathExists={condition}
# The package's unit, if there is one, may have an older binary.
After=portguard-restore.service

[Service]
EnvironmentFile=
ExecStart=
ExecStart={program} boot-unit restore --state-dir {state} --bpffs {bpffs}
ProtectHome=read-only
ReadWritePaths=
ReadWritePaths={state} {bpffs}
`

const countText = `[Unit]
Description=portguard: count the uptime for which no pod has run
ConditionPathExists={condition}
RequiresMountsFor={state}

[Service]
Type=oneshot
ExecStart={program} boot-unit count --state-dir {state}
CapabilityBoundingSet=
NoNewPrivileges=yes
ProtectSystem=strict
ReadWritePaths={state}
`

const timerText = `[Unit]
Description=portguard: count the uptime for which no pod has run, every hour
ConditionPathExists={condition}

[Timer]
OnActiveSec=1h
OnUnitActiveSec=1h

[Install]
WantedBy=timers.target
`

// units returns the text of each unit by its name.
func (p Paths) units() (map[string]string, error) {
	for _, path := range []string{p.StateDir, p.BPFFS} {
		// systemd has no way to write these in a program's path.
		if !filepath.IsAbs(path) || strings.ContainsAny(path, `"'\$`) || strings.ContainsFunc(path, unicode.IsControl) {
			return nil, fmt.Errorf("a unit cannot name the directory %q", path)
		}
	}
	literal := func(path string) string { return strings.ReplaceAll(filepath.Clean(path), "%", "%%") }
	word := func(path string) string { return `"` + literal(path) + `"` }
	program := programIn(p.StateDir)
	fill := strings.NewReplacer("{condition}", literal(program), "{program}", word(program), "{state}", word(p.StateDir), "{bpffs}", word(p.BPFFS)).Replace
	return map[string]string{
		restoreService: header + systemd.RestoreUnit + fill(restoreText),
		countService:   header + fill(countText),
		countTimer:     header + fill(timerText),
	}, nil
}
