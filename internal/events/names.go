package events

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"portguard/internal/agent"
	"portguard/internal/host"
	"portguard/internal/loader"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// newLinkInterval is the least time between two searches for a link that is not known.
const newLinkInterval = 20 * time.Millisecond

// names looks a number up again when it is new, but not for every packet of a flood.
type names struct {
	ctx    context.Context
	guard  *loader.Guard
	node   agent.Node
	source config.Source

	enforced            *state.Revision
	rules               map[policy.RuleID]string
	host                *host.Snapshot
	rulesRead, hostRead time.Time
	// sought holds the rules for which the policy has been read in vain.
	sought map[policy.RuleID]bool
}

func (n *names) describe(e layer.Event) Packet {
	p := Packet{
		Time: e.Time, Action: e.Action, Rule: n.rule(e.Rule), Layer: e.Layer, Interface: n.link(e.InterfaceIndex), Protocol: e.Protocol.String(),
		Source: e.Source.Addr(), SourcePort: e.Source.Port(), Destination: e.Destination.Addr(), DestinationPort: e.Destination.Port(),
	}
	// The kernel reports only the rule, so the reference verdict tells why.
	rs := n.ruleset()
	if i := slices.IndexFunc(rs.Rules, func(r policy.Rule) bool { return r.Name == p.Rule }); i >= 0 {
		rule := &rs.Rules[i]
		if rule.Limits() {
			judged := n.host.Packet(p.Source, e.Protocol, p.DestinationPort, p.Interface)
			judged.Destination, judged.SourcePort = p.Destination, p.SourcePort
			verdict := rs.Judge(judged)
			p.OverRate = rule.Public || verdict.Rule == rule && verdict.Action == policy.Pass
		}
		p.Rejected = rule.Reject && !p.OverRate && e.Action == policy.Drop
	}
	return p
}

// ruleset returns what the kernel held at most countInterval ago.
func (n *names) ruleset() *policy.Ruleset {
	if time.Since(n.rulesRead) > countInterval {
		n.rulesRead = time.Now()
		if found, err := n.guard.Status(nil, n.host); err == nil && (n.enforced == nil || !n.enforced.HasDigest(found.Digest)) {
			_ = n.readRules()
		}
	}
	if n.enforced == nil {
		return &policy.Ruleset{}
	}
	return n.enforced.Ruleset
}

func (n *names) readRules() error {
	if n.rules == nil {
		n.rules, n.sought = (&policy.Ruleset{}).RuleNames(), map[policy.RuleID]bool{}
	}
	loaded, err := n.node.KernelPolicy(n.ctx, n.source)
	n.rulesRead = time.Now()
	if err == nil {
		n.enforced = loaded
		maps.Copy(n.rules, loaded.Ruleset.RuleNames())
	}
	return err
}

func (n *names) rule(id policy.RuleID) string {
	if n.rules[id] == "" && (!n.sought[id] || time.Since(n.rulesRead) > countInterval) {
		n.sought[id] = true
		_ = n.readRules()
	}
	return cmp.Or(n.rules[id], fmt.Sprintf("#%016x", uint64(id)))
}

func (n *names) link(index int) string {
	// Links are renamed, so even a known one is looked up again.
	if age := time.Since(n.hostRead); age > countInterval || age > newLinkInterval && n.host.Interface(index) == nil {
		if n.host, _ = host.Read(); n.host == nil {
			n.host = &host.Snapshot{}
		}
		n.hostRead = time.Now()
	}
	if link := n.host.Interface(index); link != nil {
		return link.Name
	}
	return fmt.Sprintf("#%d", index)
}
