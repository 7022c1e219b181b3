package kube

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/members"
	"portguard/internal/policy"
)

// Note is something that the operator should know, with the way out.
type Note = members.Gap

// The names of notes.
const (
	NoteAPI         = "kubernetes-api"
	NoteWrite       = "kubernetes-write"
	NoteRefused     = "refused-members"
	NotePodsOutside = "pods-outside-zone"
	NoteNoNode      = "node-not-found"
	NoteSelector    = "bad-selector"
)

// deriveNotes returns the notes in a stable order. The caller holds mu.
func (c *Cluster) deriveNotes() []Note {
	notes := c.problems.list()
	add := func(name, format string, args ...any) {
		notes = append(notes, Note{Name: name, Detail: fmt.Sprintf(format, args...)})
	}
	if c.view.complete(nodes) && c.view[nodes].records[c.nodeName] == nil {
		add(NoteNoNode, "the cluster has no Node %q, so its labels are not followed; set --node-name", c.nodeName)
	}
	for _, text := range c.selectors {
		if _, err := labels.Parse(text); err != nil {
			add(NoteSelector, "fromNodes %q is not a label selector: %v", text, err)
		}
	}
	if refusals := c.view.refusals(); len(refusals) > 0 {
		add(NoteRefused, "not taken as members: %s; correct the object, or list the range in the policy file if it is meant", firstFew(refusals))
	}
	if pods, networks := c.strayPods(); len(pods) > 0 {
		add(NotePodsOutside, "pods on this node are outside the zone pods: %s; add the network plugin's whole range to the policy file, "+
			"or for these pods alone set zones: {pods: [%s]}", firstFew(pods), strings.Join(networks, ", "))
	}
	return notes
}

func (v *view) refusals() (found []string) {
	for _, kind := range zoneKinds {
		for name, r := range v[kind].records {
			if len(r.refused) > 0 {
				found = append(found, fmt.Sprintf("%s %s: %s", resources[kind].kind, name, strings.Join(r.refused, ", ")))
			}
		}
	}
	slices.Sort(found)
	return found
}

// strayPods returns this node's pods that neither the API's ranges nor the compiled zone cover,
// and the /24 and /64 networks that would. The API's ranges count too because the zone lags behind them.
func (c *Cluster) strayPods() (pods, networks []string) {
	if !c.view.complete(podRangeKinds...) {
		return nil, nil
	}
	for name, pod := range c.view[localPods].records {
		for _, address := range pod.addresses {
			ip := address.Addr()
			if c.podZone.Contains(ip) || slices.ContainsFunc(c.facts.Zones[policy.ZonePods], address.Overlaps) {
				continue
			}
			pods = append(pods, fmt.Sprintf("%s (%s)", name, ip))
			network := netip.PrefixFrom(ip, 24)
			if ip.Is6() {
				network = netip.PrefixFrom(ip, 64)
			}
			networks = append(networks, fmt.Sprintf("%q", network.Masked()))
		}
	}
	slices.Sort(pods)
	slices.Sort(networks)
	return pods, slices.Compact(networks)
}

func firstFew(items []string) string {
	const few = 3
	if len(items) > few {
		items = append(items[:few:few], fmt.Sprintf("and %d more", len(items)-few))
	}
	return strings.Join(items, "; ")
}

// unreachable is the key of the problem that the API gives no answer.
const unreachable = "unreachable"

// problems holds the notes about requests that fail, each under the key of its request.
type problems struct {
	changed members.Signal

	mu    sync.Mutex
	notes map[string]Note
}

func (p *problems) set(key, name, format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if note := (Note{Name: name, Detail: fmt.Sprintf(format, args...)}); note != p.notes[key] {
		p.notes[key] = note
		p.changed.Raise()
	}
}

func (p *problems) clear(key string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, present := p.notes[key]; present {
		delete(p.notes, key)
		p.changed.Raise()
	}
}

func (p *problems) has(key string) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	_, present := p.notes[key]
	return present
}

func (p *problems) list() []Note {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.SortedFunc(maps.Values(p.notes), func(a, b Note) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Detail, b.Detail))
	})
}
