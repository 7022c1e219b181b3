package main

import (
	"cmp"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

func (a *app) statusCommand() *cobra.Command {
	var withRules bool
	cmd := &cobra.Command{
		Use:   "status",
		Short: "Show what the kernel enforces, against what is wanted",
		Long: `Show what the kernel really enforces, against what is wanted, with or without the
daemon. Ready means that the last good policy was read back from the kernel; in sync,
that it is also the file's present one. The exit status is 1 if it is not ready.`,
		Example: `  sudo portguard status
  sudo portguard status --rules
  sudo portguard status -o json`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			status, err := a.node().Status(cmd.Context(), a.source())
			if err != nil {
				return err
			}
			result := statusResult{Status: status}
			if withRules && status.Present {
				enforced, err := a.kernelPolicy(cmd.Context())
				if err != nil {
					return err
				}
				result.Enforced = new(newCheckResult(enforced))
			}
			return cmp.Or(a.show(result, func() {
				if a.printStatus(status); result.Enforced != nil {
					a.stdout.Linef("")
					a.printRulesAndZones(*result.Enforced, math.MaxInt, membersShownInJSON)
				}
			}), noIf(!status.Ready))
		},
	}
	cmd.Flags().BoolVar(&withRules, "rules", false, "also show the enforced rules in full, with their ports, sources and interfaces")
	return a.withOutputFlag(cmd)
}

type statusResult struct {
	*agent.Status
	Enforced *checkResult `json:"enforced,omitempty"`
}

func (a *app) printStatus(status *agent.Status) {
	a.printSummary(status)
	if len(status.Interfaces) > 0 {
		links := console.NewTable("INTERFACE", "FAST PATH", "NOTE")
		for _, link := range status.Interfaces {
			links.Add(link.Name, link.FastPath, link.Reason)
		}
		a.stdout.Linef("")
		a.stdout.Table(links)
	}
	if len(status.Rules) > 0 {
		rules := console.NewTable("RULE", "MODE", "DROPPED", "AUDITED", "NOTE")
		for _, rule := range status.Rules {
			rules.Add(rule.Name, modeCell(rule.Mode), rule.Dropped, rule.Audited, ruleNote(rule))
		}
		if status.HiddenPorts > 0 {
			rules.Add(policy.HiddenPorts, modeCell(policy.Enforce), status.HiddenPorts, 0, "")
		}
		a.stdout.Linef("")
		a.stdout.Table(rules.WithoutEmpty(4))
	}
	if len(status.Gaps)+len(status.Drift) > 0 {
		gaps := console.NewTable("GAP", "DETAIL")
		for _, drift := range status.Drift {
			gaps.Add(console.Red.Cell("drift"), drift)
		}
		for _, gap := range status.Gaps {
			gaps.Add(console.Yellow.Cell(gap.Name), gap.Detail)
		}
		a.stdout.Linef("")
		a.stdout.Table(gaps)
	}
	if len(status.Warnings)+len(status.Hints) > 0 {
		a.stdout.Linef("")
	}
	for _, warning := range status.Warnings {
		a.stdout.Linef("%s %s", a.stdout.Paint(console.Yellow, "Warning:"), warning)
	}
	for _, hint := range status.Hints {
		a.stdout.Linef("Hint: %s", hint)
	}
}

func (a *app) printSummary(status *agent.Status) {
	out := a.stdout
	answer := map[bool]console.Painted{true: out.Paint(console.Green, "yes"), false: out.Paint(console.Red, "no")}
	out.Linef("Ready:     %s", answer[status.Ready])
	out.Linef("In sync:   %s", answer[status.InSync])
	label := "Reason:"
	for line := range strings.Lines(status.Reason) {
		out.Linef("%-10s %s", label, wording.Escape(strings.TrimSpace(line)))
		label = ""
	}
	if status.Policy != "" {
		out.Linef("Policy:    %s", wording.Escape(strings.TrimSpace(status.Policy+" "+status.Overrides.String())))
	}
	if status.Mode != "" {
		out.Linef("Mode:      %s", out.Paint(modeCell(status.Mode).Colour, string(status.Mode)))
	}
	if status.Trial != nil {
		out.Linef("Trial:     %s left to run `portguard confirm`", wording.Plural(status.Trial.SecondsLeft, "second"))
	}
	out.Linef("Daemon:    %s", map[bool]string{true: "running", false: "not running"}[status.Daemon])
	out.Linef("Fallback:  %s", status.Fallback)
	if status.Banned > 0 {
		out.Linef("Bans:      %d", status.Banned)
	}
	if len(status.OtherFirewalls) > 0 {
		out.Linef("Firewalls: %s may also drop what the policy allows", wording.Enumerate(status.OtherFirewalls, "and"))
	}
	if status.Conntrack != nil {
		out.Linef("Conntrack: %d of %d entries", status.Conntrack.Entries, status.Conntrack.Limit)
	}
}

func ruleNote(rule loader.RuleStatus) string {
	var notes []string
	if rule.Rate != "" {
		notes = append(notes, "limits to "+rule.Rate)
	}
	if rule.Reject {
		notes = append(notes, "rejects")
	}
	return strings.Join(notes, ", ")
}

func modeCell(mode policy.Mode) console.Cell {
	if mode == policy.Enforce {
		return console.Plain.Cell(string(mode))
	}
	return console.Yellow.Cell(string(mode))
}
