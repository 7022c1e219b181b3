package main

import (
	"cmp"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/agent"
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
					a.stdout.linef("")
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
		links := newTable("INTERFACE", "FAST PATH", "NOTE")
		for _, link := range status.Interfaces {
			links.add(link.Name, link.FastPath, link.Reason)
		}
		a.stdout.linef("")
		a.stdout.table(links)
	}
	if len(status.Rules) > 0 {
		rules := newTable("RULE", "MODE", "DROPPED", "AUDITED", "NOTE")
		for _, rule := range status.Rules {
			rules.add(rule.Name, modeCell(rule.Mode), rule.Dropped, rule.Audited, ruleNote(rule))
		}
		if status.HiddenPorts > 0 {
			rules.add(policy.HiddenPorts, modeCell(policy.Enforce), status.HiddenPorts, 0, "")
		}
		a.stdout.linef("")
		a.stdout.table(rules.withoutEmpty(4))
	}
	if len(status.Gaps)+len(status.Drift) > 0 {
		gaps := newTable("GAP", "DETAIL")
		for _, drift := range status.Drift {
			gaps.add(cell{"drift", red}, drift)
		}
		for _, gap := range status.Gaps {
			gaps.add(cell{gap.Name, yellow}, gap.Detail)
		}
		a.stdout.linef("")
		a.stdout.table(gaps)
	}
	if len(status.Warnings)+len(status.Hints) > 0 {
		a.stdout.linef("")
	}
	for _, warning := range status.Warnings {
		a.stdout.linef("%s %s", a.stdout.paint(yellow, "Warning:"), warning)
	}
	for _, hint := range status.Hints {
		a.stdout.linef("Hint: %s", hint)
	}
}

func (a *app) printSummary(status *agent.Status) {
	out := a.stdout
	answer := map[bool]painted{true: out.paint(green, "yes"), false: out.paint(red, "no")}
	out.linef("Ready:     %s", answer[status.Ready])
	out.linef("In sync:   %s", answer[status.InSync])
	label := "Reason:"
	for line := range strings.Lines(status.Reason) {
		out.linef("%-10s %s", label, wording.Escape(strings.TrimSpace(line)))
		label = ""
	}
	if status.Policy != "" {
		out.linef("Policy:    %s", wording.Escape(strings.TrimSpace(status.Policy+" "+status.Overrides.String())))
	}
	if status.Mode != "" {
		out.linef("Mode:      %s", out.paint(modeCell(status.Mode).colour, string(status.Mode)))
	}
	if status.Trial != nil {
		out.linef("Trial:     %s left to run `portguard confirm`", plural(status.Trial.SecondsLeft, "second"))
	}
	out.linef("Daemon:    %s", map[bool]string{true: "running", false: "not running"}[status.Daemon])
	out.linef("Fallback:  %s", status.Fallback)
	if status.Banned > 0 {
		out.linef("Bans:      %d", status.Banned)
	}
	if len(status.OtherFirewalls) > 0 {
		out.linef("Firewalls: %s may also drop what the policy allows", wording.Enumerate(status.OtherFirewalls, "and"))
	}
	if status.Conntrack != nil {
		out.linef("Conntrack: %d of %d entries", status.Conntrack.Entries, status.Conntrack.Limit)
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

func modeCell(mode policy.Mode) cell {
	if mode == policy.Enforce {
		return cell{string(mode), plain}
	}
	return cell{string(mode), yellow}
}
