package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/policy"
)

type suggestResult struct {
	// Auditing is set if a rule in the kernel audits.
	Auditing bool                `json:"auditing"`
	Rules    []advise.Suggestion `json:"rules"`
	YAML     string              `json:"yaml"`
}

func (a *app) suggestCommand() *cobra.Command {
	var options advise.SuggestOptions
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Show who audit mode would have dropped, and the entries that would admit them",
		Long: `Show who the rules in audit mode would have dropped, and the smallest entries that
would admit them. The kernel keeps the record, so no daemon is needed. Sources that the
policy in the kernel now admits, or the one given with --config, are left out.
It never edits the policy.

The exit status is 1 if someone would still be dropped.`,
		Example: `  sudo portguard suggest
  sudo portguard suggest --subnets --top 0`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if options.Top < 0 {
				return usageError(cmd, errors.New("--top must be 0 or more"))
			}
			result, err := a.suggest(cmd.Context(), options)
			if err != nil {
				return err
			}
			return cmp.Or(a.show(result, func() { a.printSuggestions(result) }), noIf(result.namesSomeone()))
		},
	}
	cmd.Flags().IntVar(&options.Top, "top", 20, "show each rule's `N` busiest sources; 0 shows all")
	cmd.Flags().BoolVar(&options.Subnets, "subnets", false, "propose each source's /24 or /64, which is more than was seen")
	return a.withOutputFlag(cmd)
}

func (r *suggestResult) namesSomeone() bool {
	return slices.ContainsFunc(r.Rules, func(rule advise.Suggestion) bool { return len(rule.Sources) > 0 })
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
	seen, err := a.readAuditRecord()
	if err != nil {
		return nil, err
	}
	rules := advise.Suggest(present.Ruleset, seen, options)
	return &suggestResult{Auditing: auditing, Rules: rules, YAML: advise.SuggestionsYAML(rules)}, nil
}

func (a *app) readAuditRecord() (seen advise.AuditRecord, err error) {
	snapshot, err := host.Read()
	if err != nil {
		return seen, err
	}
	seen.Arrival = func(source netip.Addr) policy.Packet {
		return snapshot.Packet(source, 0, 0, cmp.Or(snapshot.Towards(source, netip.Addr{}), &host.Interface{}).Name)
	}
	guard, err := loader.New(a.bpffs)
	if err != nil {
		return seen, err
	}
	defer guard.Close()
	if seen.Counts, err = guard.Counts(); err != nil {
		return seen, err
	}
	seen.Sources, err = guard.AuditedSources()
	return seen, err
}

func (a *app) printSuggestions(result *suggestResult) {
	t := newTable("RULE", "SOURCE", "PACKETS", "FIRST SEEN", "LAST SEEN")
	var remarks []string
	for _, rule := range result.Rules {
		for _, s := range rule.Sources {
			t.add(rule.Name, s.Address, s.Packets, s.FirstSeen.Format(time.DateTime), s.LastSeen.Format(time.DateTime))
		}
		if rule.Omitted > 0 {
			remarks = append(remarks, fmt.Sprintf("%q: %s left out, here and below; --top 0 shows all.", rule.Name, plural(rule.Omitted, "quieter source")))
		}
		if rule.Sample {
			remarks = append(remarks, fmt.Sprintf("%q: this is only a sample. The kernel holds no source for %d of its %s.",
				rule.Name, rule.Unattributed, plural(rule.Audited, "audited packet")))
		}
	}
	switch {
	case result.namesSomeone():
		a.stdout.table(t)
	case !result.Auditing:
		a.stdout.linef("No rule is auditing. To see who is being dropped, use `portguard events`.")
	default:
		a.stdout.linef("Nobody seen so far would be dropped. Next: `portguard plan --mode enforce`.")
	}
	if len(remarks) > 0 {
		a.stdout.linef("")
	}
	for _, remark := range remarks {
		a.stdout.linef("%s", a.stdout.paint(yellow, remark))
	}
	if result.YAML != "" {
		a.stdout.linef("\nTo admit those that you know, merge their entries into the policy:\n\n%s", strings.TrimSpace(result.YAML))
	}
}
