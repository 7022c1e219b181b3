package main

import (
	"errors"

	"github.com/spf13/cobra"

	"portguard/internal/change"
	"portguard/internal/lock"
	"portguard/internal/state"
)

func (a *app) restoreCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "restore",
		Short: "Enforce the saved last good policy",
		Long: `Enforce the saved last good policy, without reading the policy file or asking
Kubernetes. The boot unit runs this before the network is up. It also undoes a trial.`,
		Example: "  sudo portguard restore",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := change.Restore(cmd.Context(), a.node(), a.source())
			a.warnAboutChange(outcome)
			held, _ := errors.AsType[*lock.HeldError](err)
			switch {
			case err == nil:
				a.printChange(outcome, "Restored")
			case held != nil && held.Holder.Daemon:
				a.stdout.linef("Nothing to restore: the daemon, %s, holds the guard and keeps it enforced.", held.Holder)
			case errors.Is(err, state.ErrNotFound):
				a.stdout.linef("Nothing to restore: no policy is saved in %s.", printable(a.stateDir))
			default:
				return err
			}
			return nil
		},
	}
}

func (a *app) removeCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "remove",
		Short: "Take the guard out of the kernel, and forget the saved policy",
		Long: `Take away everything that portguard put in the kernel, which opens every port that
it guarded, and forget the policy that was saved for boot. It reads no policy file.`,
		Example: "  sudo portguard remove",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			writer, err := a.node().Lock(cmd.Context(), "remove")
			if err != nil {
				return err
			}
			defer writer.Close()
			found, err := writer.Remove()
			switch {
			case err != nil:
			case found:
				a.stdout.linef("Removed: no port is guarded, now or at boot.")
			default:
				a.stdout.linef("The kernel held no guard, and none is saved for boot.")
			}
			return err
		},
	}
}
