package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/fleet"
	"portguard/internal/inventory"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

func (a *app) snapshotCommand() *cobra.Command {
	var name string
	var since time.Duration
	s := snapshotter{app: a}
	cmd := &cobra.Command{
		Use:   "snapshot",
		Short: "Print this node's status, listeners and busiest sources as JSON",
		Long: `Print this node's status, its listeners, its bans, and the busiest sources that each rule
has dropped or audited, as JSON for "portguard report". It judges the policy in the kernel.
The exit status is 0 whatever it finds; what it cannot read, the snapshot says.`,
		Example: "  ssh web-1 sudo portguard snapshot > web-1.json",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if s.top < 0 {
				return usageError(cmd, errors.New("--top must be 0 or more"))
			}
			if name == "" {
				if name, err = os.Hostname(); err != nil {
					return err
				}
			}
			s.Snapshot = fleet.Snapshot{Kind: fleet.Kind, Version: fleet.Version, Node: name, Taken: time.Now().UTC().Truncate(time.Second), Release: versionText()}
			if since > 0 {
				s.since = time.Now().Add(-since)
			}
			if err := s.take(cmd.Context()); err != nil {
				return err
			}
			return (&fleet.Format{Name: fleet.JSON}).Show(a.stdout, s.Snapshot, nil)
		},
	}
	cmd.Flags().StringVar(&name, "node-name", "", "the `NAME` of this machine in the report (default: the host name)")
	cmd.Flags().IntVar(&s.top, "top", fleet.DefaultTop, "keep each rule's `N` busiest sources, and as many bans; 0 keeps all")
	cmd.Flags().Var(console.Span{Value: &since}, "since", "keep only sources last seen within this `TIME`, such as 12h or 7d")
	return cmd
}

type snapshotter struct {
	*app
	fleet.Snapshot
	top   int
	since time.Time
}

// take fails only if there is no status: a snapshot that lacks another part says so, and is still worth having.
func (s *snapshotter) take(ctx context.Context) error {
	status, err := s.node().Status(ctx, s.source())
	if err != nil {
		return err
	}
	s.Status = &fleet.Status{Present: status.Present, Ready: status.Ready, InSync: status.InSync, Reason: status.Reason, Mode: string(status.Mode), Gaps: []fleet.Gap{}}
	for _, drift := range status.Drift {
		s.addGap("drift", drift)
	}
	for _, gap := range status.Gaps {
		s.addGap(gap.Name, gap.Detail)
	}
	if enforced, err := s.kernelPolicy(ctx); err == nil { // If not, the scan says why.
		s.Status.Policy = textDigest(&enforced.Request)
	}
	// The flags have served to tell whether the node is in sync. The rest is about the kernel alone.
	s.config, s.cluster, s.overrides = "", nil, config.Overrides{}
	s.Ports, s.Rules, s.Bans, s.Unread = []fleet.Port{}, []fleet.Rule{}, []fleet.Ban{}, []string{}
	s.noteUnread("the ports", s.readPorts(ctx))
	s.noteUnread("the sources", s.readRules(ctx, status))
	s.noteUnread("the bans", s.readBans())
	return nil
}

func (s *snapshotter) addGap(name, detail string) {
	s.Status.Gaps = append(s.Status.Gaps, fleet.Gap{Name: name, Detail: detail})
}

func (s *snapshotter) noteUnread(what string, err error) {
	if err != nil {
		s.Unread = append(s.Unread, fmt.Sprintf("%s: %v", what, err))
	}
}

// textDigest leaves out the files that the policy names, which may well differ from node to node.
func textDigest(request *config.Request) string {
	const digits = 8
	return request.Text.Sum()[:digits]
}

func (s *snapshotter) readPorts(ctx context.Context) error {
	result, err := s.scan(ctx)
	if err != nil {
		return err
	}
	for _, p := range result.Ports {
		owner := p.Process.Name
		if p.Origin != inventory.FromSocket {
			owner = strings.ToUpper(string(p.Origin))
		}
		s.Ports = append(s.Ports, fleet.Port{
			Port: p.Port, Process: owner, Service: p.Service, Private: p.Private,
			Reach: string(p.Reach), Rule: p.Rule, Allow: p.Allow, AuditOnly: p.AuditOnly, Unjudged: p.Unjudged, Exposed: p.Exposed,
		})
	}
	if len(result.Notes) > 0 {
		s.addGap(fleet.ScanGap, strings.Join(result.Notes, "; "))
	}
	return result.judge.unreadable
}

func (s *snapshotter) readRules(ctx context.Context, status *agent.Status) error {
	rules := tallies{}
	for _, rule := range status.Rules {
		rules.of(rule.Name).Dropped, rules.of(rule.Name).Audited = rule.Dropped, rule.Audited
	}
	if status.HiddenPorts > 0 {
		rules.of(policy.HiddenPorts).Dropped = status.HiddenPorts
	}
	drops, _, err := s.node().Drops(ctx)
	for _, drop := range drops {
		if !drop.Last.Before(s.since) {
			rules.of(drop.Rule).addDrop(drop)
		}
	}
	if s.Status.Policy != "" {
		found, failure := s.suggest(ctx, advise.SuggestOptions{Top: s.top, Since: s.since})
		if err = cmp.Or(err, failure); failure == nil {
			for _, suggestion := range found.Rules {
				rules.of(suggestion.Name).addSuggestion(suggestion)
			}
		}
	}
	for _, name := range slices.Sorted(maps.Keys(rules)) {
		rule := rules[name]
		for _, source := range fleet.Busiest(slices.Collect(maps.Values(rule.seen)), s.top) {
			rule.Sources = append(rule.Sources, *source)
		}
		rule.Omitted = max(rule.Omitted, len(rule.seen)-len(rule.Sources))
		s.Rules = append(s.Rules, rule.Rule)
	}
	return err
}

// tally joins the daemon's record of a rule with what suggest makes of it.
type tally struct {
	fleet.Rule
	seen map[netip.Addr]*fleet.Source
}

type tallies map[string]*tally

func (all tallies) of(rule string) *tally {
	if all[rule] == nil {
		all[rule] = &tally{fleet.Rule{Name: rule, Sources: []fleet.Source{}}, map[netip.Addr]*fleet.Source{}}
	}
	return all[rule]
}

func (t *tally) absorb(source fleet.Source) *fleet.Source {
	if t.seen[source.Address] == nil {
		t.seen[source.Address] = &fleet.Source{}
	}
	t.seen[source.Address].Absorb(source)
	return t.seen[source.Address]
}

func (t *tally) addDrop(d state.Drop) {
	port := policy.PortRange{Protocol: d.Protocol, First: d.Port, Last: d.Port}
	t.absorb(fleet.Source{Address: d.Source, Dropped: d.Action == policy.Drop, Ports: []string{port.String()}, Packets: d.Packets, First: d.First, Last: d.Last})
}

func (t *tally) addSuggestion(suggestion advise.Suggestion) {
	t.Omitted = max(t.Omitted, suggestion.Omitted)
	if len(suggestion.Entries) > 0 {
		t.Proposals = append(t.Proposals, suggestion.Proposal())
	}
	notes := suggestion.Notes()
	for _, found := range suggestion.Sources {
		source := fleet.Source{Address: found.Address, First: found.FirstSeen, Last: found.LastSeen, Suggested: true, Note: notes[found.Address]}
		if suggestion.Port != "" {
			source.SuggestedFor = []string{suggestion.Port}
		}
		// These packets may be those of the daemon's record, so they do not add to them.
		held := t.absorb(source)
		held.Packets = max(held.Packets, found.Packets)
	}
}

func (s *snapshotter) readBans() error {
	list, err := s.node().Bans()
	if err != nil {
		return err
	}
	latest := slices.Clone(list.Bans)
	slices.SortStableFunc(latest, func(a, b state.Ban) int { return b.Since.Compare(a.Since) })
	for _, ban := range latest[:min(len(latest), cmp.Or(s.top, len(latest)))] {
		s.Bans = append(s.Bans, fleet.Ban{Address: banText(ban.Prefix), Reason: ban.Reason, Until: ban.Until})
	}
	if s.BanCount = len(list.Bans); list.Damaged {
		return errors.New(agent.DamagedBans)
	}
	return nil
}
