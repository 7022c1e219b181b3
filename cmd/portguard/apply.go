package main

import (
	"errors"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/change"
	"portguard/internal/host"
)

func (a *app) applyCommand() *cobra.Command {
	var request change.Request
	cmd := &cobra.Command{
		Use:   "apply",
		Short: "Enforce the policy once, save it for boot, and exit",
		Long: `Enforce the policy once, save it for boot, and exit. The kernel goes on enforcing.
A policy that would cut an SSH connection to this host is refused.

With --confirm-within the policy is on trial: it is undone unless "portguard confirm"
comes in time, and it is not saved until then. That also works beside the daemon.`,
		Example: `  sudo portguard apply --cluster 10.0.0.0/16,fd00::/48
  sudo portguard apply --config new.yaml --confirm-within 60s`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("confirm-within") && request.ConfirmWithin < time.Second {
				return usageError(cmd, errors.New("--confirm-within must be at least 1s"))
			}
			request.Node, request.Source, request.SSHConnection = a.node(), a.source(), a.getenv("SSH_CONNECTION")
			outcome, err := change.Apply(cmd.Context(), request)
			a.warnAboutChange(outcome)
			if err != nil {
				return err
			}
			a.printChange(outcome, "Applied")
			if request.ConfirmWithin > 0 {
				a.printTrial(outcome, request.ConfirmWithin)
			}
			a.printUnnamedListeners(outcome)
			return nil
		},
	}
	cmd.Flags().BoolVar(&request.Force, "force", false, "apply a policy even though it cuts an SSH connection")
	cmd.Flags().DurationVar(&request.ConfirmWithin, "confirm-within", 0, "undo the change unless it is confirmed within this `TIME`, such as 60s")
	addKubeFlags(cmd, &request.Kube)
	return a.withClusterFlag(cmd)
}

func (a *app) warnAboutChange(outcome change.Outcome) {
	if outcome.Loaded != nil {
		a.warnAbout(outcome.Loaded.Ruleset)
	}
	for _, warning := range outcome.Warnings {
		a.warnf("%s", warning)
	}
}

func (a *app) printChange(outcome change.Outcome, verb string) {
	switch {
	case outcome.Loaded.Disabled():
		a.stdout.linef("The mode is disabled: no port is guarded.")
	case outcome.Reloaded:
		a.stdout.linef("%s %s.", verb, describe(outcome.Loaded))
	case len(outcome.Repairs) == 0:
		a.stdout.linef("Unchanged: the kernel already holds %s.", describe(outcome.Loaded))
	}
	for _, repair := range outcome.Repairs {
		a.stdout.linef("Repaired: %s.", printable(repair))
	}
}

func (a *app) printTrial(outcome change.Outcome, within time.Duration) {
	a.stdout.linef("%s Check that a new connection still gets in, then run `portguard confirm`; otherwise this is undone in %s.",
		a.stdout.paint(yellow, "On trial."), within)
	if outcome.Target != "" {
		a.stdout.linef("Confirming replaces the daemon's file, %s.", printable(outcome.Target))
	}
}

// printUnnamedListeners is advice after a change that has worked, so trouble in it is no failure.
func (a *app) printUnnamedListeners(outcome change.Outcome) {
	snapshot, err := host.Read()
	if err != nil || outcome.Loaded.Disabled() {
		return
	}
	if line, err := advise.Unnamed(outcome.Loaded.Ruleset, snapshot); err == nil && line != "" {
		a.stdout.linef("%s", line)
	}
}

func (a *app) confirmCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "confirm",
		Short: "Keep the policy that is on trial",
		Long: `Keep the policy that "apply --confirm-within" put on trial, and save it for boot.
If the daemon took the trial, the policy replaces the daemon's file, and the old
text stays beside it as FILE` + change.BackupSuffix + `.`,
		Example: "  sudo portguard confirm",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := change.Confirm(cmd.Context(), a.node())
			if err != nil {
				return err
			}
			a.stdout.linef("Confirmed: the policy stays, and is saved for boot.")
			if outcome.Target != "" {
				a.stdout.linef("It is now in %s, and any text that it replaced is in %[1]s%s.", printable(outcome.Target), change.BackupSuffix)
			}
			return nil
		},
	}
}

func (a *app) timerCommand() *cobra.Command {
	return &cobra.Command{
		Use:     change.TimerCommand + " ID",
		Short:   "Undo a trial when its time runs out; apply starts this by itself",
		Example: "  sudo portguard apply --confirm-within 60s",
		Hidden:  true,
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return change.RunTimer(a.node(), args[0], cmd.InOrStdin(), a.stdout)
		},
	}
}
