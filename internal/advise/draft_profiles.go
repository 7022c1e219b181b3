package advise

import (
	"slices"
	"strings"

	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// signs is what gives away the software behind a profile. One sign is enough.
type signs struct {
	profile string
	// processes and links hold the starts of names.
	processes, links []string
	// tcpPorts holds only ports that little else uses.
	tcpPorts []uint16
}

// knownSigns has each profile before those that it includes.
var knownSigns = []signs{
	{profile: "k3s", processes: []string{"k3s"}},
	{profile: "rke2", processes: []string{"rke2"}},
	{profile: "openshift", processes: []string{"machine-config"}, tcpPorts: []uint16{22623, 22624}},
	{profile: "kops", processes: []string{"kops-controller", "protokube", "etcd-manager"}},
	{profile: "talos", processes: []string{"apid", "trustd"}},
	{profile: "kubernetes", processes: []string{"kubelet", "kube-proxy"}, tcpPorts: []uint16{10248, 10249, 10250, 10255, 10257, 10259}},
	{profile: "etcd", tcpPorts: []uint16{2379, 2380}},
	{profile: "calico", processes: []string{"calico-"}, links: []string{"cali", "vxlan.calico"}, tcpPorts: []uint16{5473}},
	{profile: "cilium", processes: []string{"cilium-"}, links: []string{"cilium_"}},
	{profile: "flannel", processes: []string{"flanneld"}, links: []string{"flannel"}},
	{profile: "weave", processes: []string{"weaver"}, tcpPorts: []uint16{6783}},
	{profile: "monitoring", processes: []string{"node_exporter"}, tcpPorts: []uint16{9100, 9253, 7472}},
	{profile: "docker", tcpPorts: []uint16{2375, 2376, 2377}},
}

// alsoOnServers holds the profiles whose software is no sign of a cluster.
var alsoOnServers = []string{"etcd", "monitoring", "docker"}

// chooseProfiles gives a plain server none: they are written for nodes and pods.
func chooseProfiles(h *Host) []Item {
	chosen := []Item{}
	included := map[string]bool{}
	for _, s := range knownSigns {
		reason := s.evidence(h)
		if reason == "" || included[s.profile] {
			continue
		}
		chosen = append(chosen, Item{s.profile, reason})
		for _, rule := range rulesOf(s.profile) {
			included[rule.Profile] = true
		}
	}
	if !slices.ContainsFunc(chosen, func(profile Item) bool { return !slices.Contains(alsoOnServers, profile.Value) }) {
		return []Item{}
	}
	return chosen
}

func (s signs) evidence(h *Host) string {
	for _, l := range h.Listeners {
		if startsWithAny(l.Process.Name, s.processes) {
			return "process " + asciiQuote(l.Process.Name) + " listens on " + l.Ports.String()
		}
	}
	for _, l := range h.Listeners {
		if l.Ports.Protocol == policy.TCP && l.Ports.First == l.Ports.Last && slices.Contains(s.tcpPorts, l.Ports.First) {
			return l.Ports.String() + " is listening"
		}
	}
	for _, link := range h.Interfaces {
		if startsWithAny(link.Name, s.links) {
			return "there is an interface " + asciiQuote(link.Name)
		}
	}
	return ""
}

func startsWithAny(name string, starts []string) bool {
	return slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(name, start) })
}

func portsNamed(entry string) policy.PortSet {
	ports, _ := config.ParsePorts(entry)
	return ports
}

func rulesOf(profile string) []policy.Rule {
	for _, p := range config.Profiles() {
		if p.Name == profile {
			return p.Rules
		}
	}
	return nil
}
