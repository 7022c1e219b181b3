package main

import (
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// version is set by the linker: -ldflags '-X main.version=1.2.3'.
var version string

// versionText falls back on what the Go tool recorded of the checkout.
func versionText() string {
	if version != "" {
		return version
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		return info.Main.Version
	}
	return "devel"
}

func (a *app) versionCommand() *cobra.Command {
	return a.withOutputFlag(&cobra.Command{
		Use:     "version",
		Short:   "Print the version",
		Example: "  portguard version",
		Args:    noArguments,
		RunE: func(*cobra.Command, []string) error {
			platform := runtime.GOOS + "/" + runtime.GOARCH
			result := map[string]string{"version": versionText(), "go": runtime.Version(), "platform": platform}
			return a.show(result, func() {
				a.stdout.Linef("portguard %s (%s, %s)", versionText(), runtime.Version(), platform)
			})
		},
	})
}
