package policy

import (
	"slices"
)

// UsualNodePorts is what `nodeports` stands for unless the file says otherwise.
var UsualNodePorts = PortRange{TCP, 30000, 32767}

// checkNoLockOut refuses a `default` that would drop SSH or the cluster's own entry points because nobody thought of them.
func (f *Findings) checkNoLockOut(p *Policy) {
	if p.Default == nil || p.Default.Mode != Enforce || p.Mode != Enforce {
		return
	}
	type need struct {
		ports       PortRange
		name, entry string
	}
	needs := []need{{PortRange{TCP, 22, 22}, "ssh", "ssh"}}
	if p.Kubernetes || slices.ContainsFunc(p.Rules, func(ru *RuleSpec) bool { return ru.Profile == "kubernetes" }) {
		needs = append(needs, need{PortRange{TCP, 6443, 6443}, "api-server", "6443"},
			need{PortRange{TCP, 10256, 10256}, "kube-proxy-health", "10256"}, need{p.NodePorts, "nodeports", "nodeports"})
	}
	var named PortSet
	for _, ru := range p.Rules {
		named = NewPortSet(named, ru.Ports)
	}
	for _, n := range needs {
		if len(PortSet{n.ports}.Without(named)) > 0 {
			f.Failf(p.Default.At, "`default` would close %s, which no rule names; add this rule, with `allow` as narrow as you like ([] closes it): - {name: %s, ports: [%s], allow: [any]}",
				n.ports, n.name, n.entry)
		}
	}
}
