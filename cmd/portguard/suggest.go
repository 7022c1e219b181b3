package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

type suggestResult struct {
	// Auditing is set if a rule in the kernel audits, and Recording if a daemon records ports and drops.
	Auditing  bool `json:"auditing"`
	Recording bool `json:"recording"`
	advise.Suggestions
	YAML  string   `json:"yaml"`
	Notes []string `json:"notes"`
}

func (a *app) suggestCommand() *cobra.Command {
	var options advise.SuggestOptions
	var since time.Duration
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Show who was dropped or audited, and the entries that would admit them",
		Long: `Show who the rules have dropped or, in audit mode, would have, and the smallest entries
that would admit them. The kernel records who was audited; only the daemon records ports
and drops. Left out are the blocked, the banned, scanners of ports on which nothing
listens, and whom the policy in the kernel now admits, or the one given with --config.
It never edits the policy.

The exit status is 1 if it names someone.`,
		Example: `  sudo portguard suggest
  sudo portguard suggest --since 12h --subnets --top 0`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if options.Top < 0 {
				return usageError(cmd, errors.New("--top must be 0 or more"))
			}
			if since > 0 {
				options.Since = time.Now().Add(-since)
			}
			result, err := a.suggest(cmd.Context(), options)
			if err != nil {
				return err
			}
			a.warnEach(result.Notes)
			return cmp.Or(a.show(result, func() { a.printSuggestions(result) }), noIf(result.NamesSomeone()))
		},
	}
	cmd.Flags().IntVar(&options.Top, "top", 20, "show each rule's `N` busiest sources; 0 shows all")
	cmd.Flags().BoolVar(&options.Subnets, "subnets", false, "propose each source's /24 or /64, which is more than was seen")
	cmd.Flags().Var(console.Span{Value: &since}, "since", "show only those last seen within this `TIME`, such as 12h or 7d")
	return a.withOutputFlag(cmd)
}

func (a *app) suggest(ctx context.Context, options advise.SuggestOptions) (*suggestResult, error) {
	present, err := a.kernelPolicy(ctx)
	if errors.Is(err, agent.ErrNothingEnforced) {
		return nil, errors.New("no policy is in the kernel, so nothing has been audited; start with `portguard apply --mode audit`")
	} else if err != nil {
		return nil, err
	}
	auditing := present.Ruleset.Audits()
	if a.namesPolicy() {
		if present, err = a.filePolicy(); err != nil {
			return nil, err
		}
	}
	seen, notes, err := a.readEvidence(ctx)
	if err != nil {
		return nil, err
	}
	found := advise.Suggest(present.Ruleset, seen, options)
	return &suggestResult{auditing, seen.Recording, found, advise.SuggestionsYAML(found.Rules), orEmpty(notes)}, nil
}

func (a *app) readEvidence(ctx context.Context) (seen advise.Evidence, notes []string, err error) {
	snapshot, err := host.Read()
	if err != nil {
		return seen, nil, err
	}
	seen.Arrival = func(source netip.Addr) policy.Packet {
		return snapshot.Packet(source, 0, 0, cmp.Or(snapshot.Towards(source, netip.Addr{}), &host.Interface{}).Name)
	}
	if seen.Listeners, notes, err = inventory.Listeners(snapshot); err != nil {
		return seen, nil, err
	}
	if seen.Drops, seen.Recording, err = a.node().Drops(ctx); err != nil {
		notes = append(notes, err.Error())
	}
	if seen.Banned, err = a.node().Banned(); err != nil {
		return seen, nil, err
	}
	guard, err := loader.New(a.bpffs)
	if err != nil {
		return seen, nil, err
	}
	defer guard.Close()
	if seen.Counts, err = guard.Counts(); err != nil {
		return seen, nil, err
	}
	seen.Sources, err = guard.AuditedSources()
	return seen, notes, err
}

func (a *app) printSuggestions(result *suggestResult) {
	t := console.NewTable("RULE", "SOURCE", "PACKETS", "FIRST SEEN", "LAST SEEN", "PORTS")
	for _, rule := range result.Rules {
		for _, s := range rule.Sources {
			t.Add(rule.Name, s.Address, s.Packets, s.FirstSeen.Local().Format(time.DateTime), s.LastSeen.Local().Format(time.DateTime),
				wording.Abridge(s.Ports, len(s.Ports), 3, ""))
		}
	}
	switch {
	case result.NamesSomeone():
		a.stdout.Table(t.WithoutEmpty(5))
	case result.Auditing:
		a.stdout.Linef("Nobody seen so far would be dropped. Next: `portguard plan --mode enforce`.")
	case result.Recording:
		a.stdout.Linef("Nobody to admit. `portguard drops` shows all who were dropped.")
	default:
		a.stdout.Linef("No rule is auditing, and only the daemon records who is dropped. Without it, use `portguard events`.")
	}
	remarks := result.remarks()
	if len(remarks) > 0 {
		a.stdout.Linef("")
	}
	for _, remark := range remarks {
		a.stdout.Linef("%s", a.stdout.Paint(console.Yellow, remark))
	}
	if result.YAML != "" {
		a.stdout.Linef("\nTo admit those that you know, merge their entries into the policy:\n\n%s", strings.TrimSpace(result.YAML))
	}
}

func (r *suggestResult) remarks() (remarks []string) {
	for _, rule := range r.Rules {
		name := strings.TrimSpace(fmt.Sprintf("%q %s", rule.Name, rule.Port))
		if rule.Omitted > 0 {
			remarks = append(remarks, fmt.Sprintf("%s: %s left out, here and below; --top 0 shows all.", name, wording.Plural(rule.Omitted, "quieter source")))
		}
		if rule.Sample {
			remarks = append(remarks, fmt.Sprintf("%s: this is only a sample. The kernel holds no source for %d of its %s.",
				name, rule.Unattributed, wording.Plural(rule.Audited, "audited packet")))
		}
		if rule.PortsUnknown() && len(rule.Sources) > 0 {
			remarks = append(remarks, name+": no rule is proposed without a port, and ports are recorded only while the daemon runs; `portguard events` shows them live.")
		}
	}
	if idle := r.Idle; idle.Sources > 0 {
		remarks = append(remarks, fmt.Sprintf("Left out: what %s sent to ports on which nothing listens.", wording.Plural(idle.Sources, "source")))
		if len(idle.PrivatePorts) > 0 {
			remarks = append(remarks, fmt.Sprintf("Private addresses tried %s; a service there would need a rule.", wording.Abridge(idle.PrivatePorts, len(idle.PrivatePorts), longestList, "")))
		}
	}
	return remarks
}
