package main

import (
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"portguard/internal/lab/demo"
)

func (a *app) demoCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "demo",
		Short: "Show the guard working, in throw-away namespaces",
		Long: `Demo builds a node, a cluster member and an outsider in network namespaces, runs
the daemon on that node, and checks who can reach port 10255 as the policy changes.

It needs root. It uses neither this machine's network nor its policy or state,
and leaves nothing behind.`,
		Example: "  sudo portguard demo",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			// A second Ctrl-C, a closed terminal or a closed pipe must not cut the clean-up short.
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
			defer stop()
			return demo.Run(ctx, "/proc/self/exe", a.stdout)
		},
	}
}
