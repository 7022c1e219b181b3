// Kubectl-portguard is the kubectl plugin alone, which builds on macOS and Windows too.
package main

import (
	"cmp"
	"os"

	"portguard/internal/fleet/plugin"
)

// version is set by the linker: -ldflags '-X main.version=1.2.3'.
var version string

func main() { os.Exit(plugin.Main(cmp.Or(version, "devel"))) }
