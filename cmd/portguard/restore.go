package main

import (
	"errors"
	"os"

	"github.com/spf13/cobra"

	"portguard/internal/agent"
)

func (a *app) restoreCommand() *cobra.Command {
	var force bool
	cmd := &cobra.Command{
		Use:   "restore",
		Short: "Enforce the saved last good policy",
		Long: `Enforce the saved last good policy, without reading the policy file or asking
Kubernetes. The boot unit runs this before the network is up. It also undoes a trial.`,
		Example: "  sudo portguard restore",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := a.node().Restore(cmd.Context(), a.source(), force)
			if daemon := agent.DaemonIn(err); daemon != nil {
				a.stdout.Linef("Nothing to restore: the daemon, %s, holds the guard and keeps it enforced.", daemon)
				return nil
			}
			if errors.Is(err, agent.ErrNothingSaved) {
				return a.showChange(outcome, false, nil, func() { a.stdout.Linef("Nothing to restore: no policy is saved in %s.", a.stateDir) })
			}
			return a.showChange(outcome, false, err, func() { a.printEnforced(outcome, "Restored") })
		},
	}
	cmd.Flags().BoolVar(&force, "force", false, "replace a policy in the kernel that is newer than the saved one")
	return cmd
}

func (a *app) removeCommand() *cobra.Command {
	return a.withOutputFlag(&cobra.Command{
		Use:   "remove",
		Short: "Take the guard out of the kernel, and forget the saved policy",
		Long: `Take away everything that portguard put in the kernel, which opens every port that
it guarded, and forget the policy that was saved for boot. It reads no policy file.`,
		Example: "  sudo portguard remove",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := a.node().Remove(cmd.Context())
			return a.showChange(outcome, false, err, func() {
				if outcome.Changed {
					a.stdout.Linef("Removed: no port is guarded, and no policy is saved.")
				} else {
					a.stdout.Linef("Unchanged: the kernel held no guard, and no policy is saved.")
				}
				if _, err := os.Stat(a.configPath()); err == nil {
					a.stdout.Linef("A daemon that starts, as the package's does after a reboot, enforces %s again.", a.configPath())
				}
			})
		},
	})
}
