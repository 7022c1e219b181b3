package loader

import (
	"fmt"
	"slices"
	"strings"

	"portguard/internal/host"
	"portguard/internal/policy"
)

// gaps lists the rows of docs/gaps.md that the kernel's state makes apply.
func (r *readings) gaps(rs *policy.Ruleset, h *host.Snapshot, conntrack *ConntrackUse) []Gap {
	gaps := []Gap{}
	add := func(applies bool, name, format string, args ...any) {
		if applies {
			gaps = append(gaps, Gap{Name: name, Detail: fmt.Sprintf(format, args...)})
		}
	}
	var bare, behind []string
	for _, iface := range r.fast.Interfaces {
		if iface.Hook == policy.NoFastPath {
			bare = append(bare, iface.Name)
		} else if iface.Behind {
			behind = append(behind, iface.Name)
		}
	}
	fast, table := r.fast.Present, r.table.Present

	add(!fast && rs.FastPath != policy.NoFastPath && r.fast.Unavailable != "", "no-fast-path", "%s", r.fast.Unavailable)
	add(r.noTable != nil, "no-fallback", "%v", r.noTable)
	add(table && len(bare) > 0, "cni-bypass",
		"only nftables guards %q, and a CNI's eBPF can bypass it for NodePorts and hostPorts", bare)
	add(!table && len(bare) > 0, "unguarded-interfaces", "nothing guards %q", bare)
	add(!table && len(rs.Interfaces) == 0 && slices.ContainsFunc(h.Interfaces, func(i host.Interface) bool { return i.PerPod }),
		"local-pods", "with no fallback, packets from this node's own pods are judged only if they cross a bridge")
	add(!table, "host-changes", "with no fallback, a new address or interface is open until the daemon or `apply` sees it")
	add(table && len(r.fast.Lag) > 0, "host-changes", "only nftables covers this: %s", strings.Join(r.fast.Lag, "; "))
	if len(rs.PodGuard.Rules) > 0 {
		const passing = "so a pod that is masqueraded to this node's address can pass rules that are meant for nodes"
		plugin := h.DatapathOutsideNetfilter()
		add(!table, "pod-bypass", "only the fallback judges what pods send to other nodes, %s; switch it on", passing)
		add(table && plugin != "", "pod-bypass", "%s may forward pods' packets past netfilter, %s; keep pods from those ports with its own network policy", plugin, passing)
	}
	add(r.fast.Clsact, "clsact", "this kernel has no TCX, and a CNI may delete the tc filter until the daemon puts it back")
	add(len(behind) > 0, "behind-filter", "another kind of tc filter holds priority 1 on %q, and runs before the fast path", behind)

	unrecorded := strings.Join(r.fast.Unrecorded, "; ")
	add(fast && table && unrecorded != "", "replies",
		"the fast path drops only opening packets and leaves the rest to nftables, since it cannot see all that leaves by %s", unrecorded)
	add(fast && !table && unrecorded != "", "replies",
		"replies to guarded ports may be dropped, since the fast path cannot see all that leaves by %s", unrecorded)

	add(r.recordFull, "flows-full", "in the last hour, nftables had no room to record a flow from a guarded port, and dropped its replies; "+
		"keep guarded ports out of the ephemeral and masquerade ranges")

	if conntrack != nil {
		const nearlyFull = 0.9
		add(float64(conntrack.Entries) > nearlyFull*float64(conntrack.Limit) && conntrack.Limit > 0, "conntrack",
			"the connection-tracking table is nearly full (%d of %d); raise net.netfilter.nf_conntrack_max in /etc/sysctl.d, "+
				"and list nf_conntrack in /etc/modules-load.d so that the setting is there at boot", conntrack.Entries, conntrack.Limit)
	}
	return gaps
}
