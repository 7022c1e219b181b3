package main

import (
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/console"
	"portguard/internal/policy"
	"portguard/internal/state"
	"portguard/internal/wording"
)

// dropRow spells the protocol as `events` does.
type dropRow struct {
	state.Drop
	Protocol string `json:"protocol"`
}

func (a *app) dropsCommand() *cobra.Command {
	var since time.Duration
	var rule string
	cmd := &cobra.Command{
		Use:   "drops",
		Short: "Show who was dropped or audited, by rule, source and port",
		Long: `Show the daemon's record of who was dropped or audited, latest first. It lasts through
restarts. It is made from the kernel's sample of packets, so in a flood it misses some,
and each count is a lower bound; "portguard status" has each rule's exact count.`,
		Example: `  sudo portguard drops --since 12h
  sudo portguard drops --rule '(default)' -o json`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			drops, recording, err := a.node().Drops(cmd.Context())
			if err != nil {
				return err
			}
			if !recording {
				a.stderr.Warnf("only the daemon keeps this record, and it is not running; `portguard events` follows packets without it")
			}
			rows := []dropRow{}
			for _, d := range drops {
				if (rule == "" || d.Rule == rule) && (since == 0 || time.Since(d.Last) <= since) {
					rows = append(rows, dropRow{d, d.Protocol.String()})
				}
			}
			if rule != "" && !slices.ContainsFunc(drops, func(d state.Drop) bool { return d.Rule == rule }) {
				a.warnUnknownRule(cmd, rule)
			}
			return a.show(map[string]any{"drops": rows, "recording": recording}, func() { a.printDrops(rows) })
		},
	}
	cmd.Flags().Var(console.Span{Value: &since}, "since", "show only those last seen within this `TIME`, such as 12h or 7d")
	cmd.Flags().StringVar(&rule, "rule", "", "show only the rule with this `NAME`")
	return a.withOutputFlag(cmd)
}

// warnUnknownRule keeps a mistyped name from passing for a rule that dropped nobody.
func (a *app) warnUnknownRule(cmd *cobra.Command, name string) {
	if enforced, err := a.kernelPolicy(cmd.Context()); err == nil {
		if names := slices.Sorted(maps.Values(enforced.Ruleset.RuleNames())); !slices.Contains(names, name) {
			a.stderr.Warnf("%s", wording.Unknown("rule", name, names))
		}
	}
}

func (a *app) printDrops(rows []dropRow) {
	if len(rows) == 0 {
		a.stdout.Linef("No such packet is on record.")
		return
	}
	drops := console.NewTable("RULE", "ACTION", "SOURCE", "PORT", "AT LEAST", "FIRST", "LAST")
	for _, d := range rows {
		port := policy.PortRange{Protocol: d.Drop.Protocol, First: d.Port, Last: d.Port}
		drops.Add(d.Rule, d.Action, d.Source, port, wording.Plural(d.Packets, "packet"), d.First.Local().Format(time.DateTime), d.Last.Local().Format(time.DateTime))
	}
	a.stdout.Table(drops)
}
