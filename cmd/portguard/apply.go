package main

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/host"
	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/policy/config"
	"portguard/internal/state"
	"portguard/internal/wording"
)

// changeResult is what the commands that change the guard print as JSON.
type changeResult struct {
	Changed  bool     `json:"changed"`
	DryRun   bool     `json:"dryRun"`
	OnTrial  bool     `json:"onTrial"`
	Policy   string   `json:"policy"`
	Repairs  []string `json:"repairs"`
	Warnings []string `json:"warnings"`
}

func (a *app) applyCommand() *cobra.Command {
	var options agent.Options
	var cluster kube.Options
	cmd := &cobra.Command{
		Use:   "apply",
		Short: "Enforce the policy once, save it for boot, and exit",
		Long: `Enforce the policy once, save it for boot, and exit. The kernel goes on enforcing.
A policy is held, and nothing changes, if it would cut an SSH connection to this host,
or open a port because members are not known.

With --confirm-within the policy is on trial: it is undone unless "portguard confirm"
comes in time, and it is not saved until then. That also works beside the daemon.`,
		Example: `  sudo portguard apply --cluster 10.0.0.0/16,fd00::/48
  sudo portguard apply --config new.yaml --confirm-within 60s`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("confirm-within") && options.ConfirmWithin < time.Second {
				return usageError(cmd, errors.New("--confirm-within must be at least 1s"))
			}
			options.SSHConnection = a.getenv("SSH_CONNECTION")
			outcome, err := a.node().Apply(cmd.Context(), a.source(), options, cluster)
			return a.showChange(outcome, options.DryRun, err, func() { a.printApplied(outcome, options) })
		},
	}
	cmd.Flags().BoolVar(&options.Force, "force", false, "apply a policy that would be held")
	cmd.Flags().BoolVar(&options.DryRun, "dry-run", false, "give the same answer, and change nothing")
	cmd.Flags().DurationVar(&options.ConfirmWithin, "confirm-within", 0, "undo the change unless it is confirmed within this `TIME`, such as 60s")
	addMemberFlags(cmd, &cluster)
	return a.withClusterFlag(a.withOutputFlag(cmd))
}

// showChange prints a command's warnings and, unless it has failed, its result.
func (a *app) showChange(outcome agent.Outcome, dryRun bool, err error, forPeople func()) error {
	result := changeResult{Changed: outcome.Changed, DryRun: dryRun, OnTrial: outcome.OnTrial, Repairs: orEmpty(outcome.Repairs)}
	if revision := outcome.Revision; revision != nil && len(revision.Text.Bytes()) > 0 {
		result.Policy, result.Warnings = revision.Origin(), append(wording.Strings(revision.Ruleset.Warnings), revision.Ruleset.Waiting...)
	}
	result.Warnings = orEmpty(append(result.Warnings, outcome.Warnings...))
	for _, warning := range result.Warnings {
		a.stderr.Warnf("%s", warning)
	}
	if err != nil {
		return err
	}
	return a.show(result, forPeople)
}

func (a *app) printApplied(outcome agent.Outcome, options agent.Options) {
	if options.DryRun {
		switch {
		case !outcome.Changed:
			a.printEnforced(outcome, "")
		case outcome.Revision.Disabled():
			a.stdout.Linef("Would disable the guard. Nothing was changed.")
		default:
			a.stdout.Linef("Would apply %s. Nothing was changed.", describe(outcome.Revision))
		}
		return
	}
	a.printEnforced(outcome, "Applied")
	if outcome.OnTrial {
		a.stdout.Linef("%s Check that a new connection still gets in, then run `portguard confirm`; otherwise this is undone in %s.",
			a.stdout.Paint(console.Yellow, "On trial."), options.ConfirmWithin)
	} else if options.ConfirmWithin > 0 {
		a.stdout.Linef("Nothing is on trial, as this is the last good policy.")
	}
	if outcome.Target != "" {
		a.stdout.Linef("Confirming replaces the daemon's file, %s.", outcome.Target)
	}
	if !outcome.OnTrial {
		a.noteDaemonsFile(outcome.Revision)
	}
	// This is advice after a change that has worked, so trouble in it is no failure.
	if snapshot, err := host.Read(); err == nil && !outcome.Revision.Disabled() {
		if line, err := advise.Unnamed(outcome.Revision.Ruleset, snapshot); err == nil && line != "" {
			a.stdout.Linef("%s", line)
		}
	}
}

// noteDaemonsFile warns that a policy which was kept from elsewhere may not outlast a daemon's start.
func (a *app) noteDaemonsFile(kept *state.Revision) {
	path := cmp.Or(a.getenv("PORTGUARD_CONFIG"), defaultConfig)
	if text, err := config.ReadFile(path); err == nil && kept != nil && !kept.Disabled() && !bytes.Equal(text, kept.Text.Bytes()) {
		a.stdout.Linef("A daemon that starts enforces %s in its place, unless that would open a port; put this policy there.", path)
	}
}

func (a *app) printEnforced(outcome agent.Outcome, verb string) {
	switch {
	case outcome.Revision.Disabled():
		a.stdout.Linef("The mode is disabled: no port is guarded.")
	case !outcome.Changed:
		a.stdout.Linef("Unchanged: the kernel already holds %s.", describe(outcome.Revision))
	case len(outcome.Repairs) == 0:
		a.stdout.Linef("%s %s.", verb, describe(outcome.Revision))
	}
	for _, repair := range outcome.Repairs {
		a.stdout.Linef("Repaired: %s.", repair)
	}
}

func (a *app) confirmCommand() *cobra.Command {
	return a.withOutputFlag(&cobra.Command{
		Use:   "confirm",
		Short: "Keep the policy that is on trial",
		Long: `Keep the policy that "apply --confirm-within" put on trial, and save it for boot.
If the daemon took the trial, the policy replaces the daemon's file, and the old
text stays beside it as FILE` + agent.BackupSuffix + `. It fails if the trial has been undone.`,
		Example: "  sudo portguard confirm",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := a.node().Confirm(cmd.Context())
			return a.showChange(outcome, false, err, func() {
				if !outcome.Changed {
					a.stdout.Linef("Unchanged: nothing is on trial, and the policy in force is saved for boot.")
					return
				}
				a.stdout.Linef("Confirmed: the policy stays, and is saved for boot.")
				if outcome.Target != "" {
					a.stdout.Linef("It is now in %s, and any text that it replaced is in %s%s.", outcome.Target, members.Resolved(outcome.Target), agent.BackupSuffix)
				} else {
					a.noteDaemonsFile(outcome.Revision)
				}
			})
		},
	})
}

func (a *app) rollbackCommand() *cobra.Command {
	return a.withOutputFlag(&cobra.Command{
		Use:   "rollback",
		Short: "Undo the policy that is on trial, now",
		Long: `Undo the policy that "apply --confirm-within" put on trial, without waiting for its time
to run out. No file is changed, and no daemon enforces that text until it changes or is applied.`,
		Example: "  sudo portguard rollback",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			outcome, err := a.node().Rollback(cmd.Context())
			return a.showChange(outcome, false, err, func() {
				if outcome.Changed {
					a.stdout.Linef("Rolled back: the trial is undone.")
				} else {
					a.stdout.Linef("Unchanged: nothing is on trial.")
				}
			})
		},
	})
}

func (a *app) timerCommand() *cobra.Command {
	return &cobra.Command{
		Use:     agent.TimerCommand + " ID",
		Short:   "Undo a trial when its time runs out; apply starts this by itself",
		Example: "  sudo portguard apply --confirm-within 60s",
		Hidden:  true,
		Args:    cobra.ExactArgs(1),
		RunE: func(_ *cobra.Command, args []string) error {
			return a.node().RunTimer(args[0], os.Stdin, os.Stdout)
		},
	}
}
