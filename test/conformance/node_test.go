// Package conformance checks on the running kernel what happens to a packet, under the default layers and
// under each layer alone. Every test makes network namespaces of its own, and needs root.
package conformance

import (
	"flag"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// The policy of most tests. The member may reach every port in it, and the outsider none.
const (
	zones = `
zones:
  nodes: [10.0.0.0/24, "fd00::/64"]
  pods: [10.244.0.0/16, "fd00:244::/48"]
  control-plane: [10.0.0.6, "fd00::6"]
`
	standard = zones + `
rules:
  - {name: kubelet, ports: [10250, 10255], allow: [nodes, pods]}
  - {name: etcd, ports: [2379-2380], allow: [control-plane]}
  - {name: overlay, ports: [4789/udp, 8472/udp, 9899/sctp, ip-proto-4], allow: [nodes]}
`
)

// openPort is named by no rule.
const openPort = 8080

// family holds one IP version's addresses, which are those of lab.Topology.
type family struct {
	node, member, outsider, pod netip.Addr
	// spare is for tests that give the node another address.
	spare netip.Addr
}

var (
	ip       = netip.MustParseAddr
	v4       = family{ip("10.0.0.5"), ip("10.0.0.6"), ip("203.0.113.9"), ip("10.244.1.7"), ip("192.0.2.80")}
	v6       = family{ip("fd00::5"), ip("fd00::6"), ip("2001:db8:bad::9"), ip("fd00:244:0:1::7"), ip("2001:db8:80::80")}
	families = []family{v4, v6}

	nodeAddresses  = []string{"10.0.0.5/24", "fd00::5/64"}
	spareAddresses = []string{v4.spare.String(), v6.spare.String()}
)

// layers is a choice of fast path and fallback.
type layers struct {
	name     string
	fastPath policy.FastPath
	fallback policy.Fallback
}

var (
	bothLayers    = layers{"default", policy.TC, policy.Nftables}
	tcAlone       = layers{"tc", policy.TC, policy.NoFallback}
	xdpAlone      = layers{"xdp", policy.XDP, policy.NoFallback}
	nftablesAlone = layers{"nftables", policy.NoFastPath, policy.Nftables}
	xdpAndBackup  = layers{"xdp+nftables", policy.XDP, policy.Nftables}

	// A test chooses everyLayer if its outcome hangs on the kernel's version, so that guests do not thin it.
	everyLayer = []layers{bothLayers, tcAlone, xdpAlone, nftablesAlone}
)

func (l layers) hasFastPath() bool { return l.fastPath != policy.NoFastPath }
func (l layers) hasFallback() bool { return l.fallback != policy.NoFallback }

// node is a namespace with a guard, which holds nothing until the first apply.
type node struct {
	*lab.Namespace
	layers
	t       *testing.T
	bpffs   string
	guard   *loader.Guard
	ruleset *policy.Ruleset
	// facts is what Kubernetes says, to a policy that asks.
	facts policy.Facts
	bans  []policy.Ban
	// files holds zone files by name.
	files map[string][]byte
	// seen holds the names of the probes that have arrived.
	seen map[string]bool
	// sockets holds the raw sockets that watch for crafted packets.
	sockets map[rawKind]int
}

func newNode(t *testing.T, ns *lab.Namespace, l layers, bpffs string) *node {
	t.Helper()
	n := &node{
		Namespace: ns, layers: l, t: t, bpffs: bpffs,
		files: map[string][]byte{}, seen: map[string]bool{}, sockets: map[rawKind]int{},
	}
	n.guard = n.newGuard()
	return n
}

// newGuard returns what another process would have for the same namespace.
func (n *node) newGuard() *loader.Guard {
	n.t.Helper()
	return labtest.Keep(n.t, func() (*loader.Guard, error) {
		return lab.Get(n.Namespace, func() (*loader.Guard, error) { return loader.New(n.bpffs) })
	})
}

// eachLayer runs a test under the default and under each layer alone, or else under the chosen layers.
func eachLayer(t *testing.T, test func(*testing.T, layers), chosen ...layers) {
	t.Helper()
	labtest.NeedRoot(t)
	t.Parallel()
	if len(chosen) == 0 {
		chosen = everyLayer
		// Emulation is too slow for the whole matrix, unless tests are picked: `make test-vm RUN=.` runs it all.
		if inGuest && flag.Lookup("test.run").Value.String() == "" {
			chosen = []layers{bothLayers}
		}
	}
	for _, l := range chosen {
		t.Run(l.name, func(t *testing.T) {
			t.Parallel()
			test(t, l)
		})
	}
}

// withFrames is eachLayer for a node whose eth0 takes crafted frames.
func withFrames(t *testing.T, test func(n *node, eth0 *wire), chosen ...layers) {
	t.Helper()
	eachLayer(t, func(t *testing.T, l layers) {
		n := newNode(t, labtest.Namespace(t), l, labtest.BPFFS(t))
		test(n, n.uplink())
	}, chosen...)
}

// withSockets is eachLayer for a node among real machines.
func withSockets(t *testing.T, test func(n *node, net *lab.Topology), chosen ...layers) {
	t.Helper()
	eachLayer(t, func(t *testing.T, l layers) {
		net := labtest.Topology(t)
		test(newNode(t, net.Node.Namespace, l, labtest.BPFFS(t)), net)
	}, chosen...)
}

func (n *node) must(errs ...error) {
	n.t.Helper()
	labtest.Check(n.t, errs...)
}

// compile resolves a policy, given without its version, for the node's layers.
func (n *node) compile(text string) *policy.Ruleset {
	n.t.Helper()
	p, err := config.Parse("/policy.yaml", []byte("version: 1\n"+text), func(path string) ([]byte, error) {
		if content, found := n.files[filepath.Base(path)]; found {
			return content, nil
		}
		return nil, fs.ErrNotExist
	})
	if err != nil {
		n.t.Fatalf("%v\n%s", err, text)
	}
	p.FastPath, p.Fallback = n.fastPath, n.fallback
	ruleset, err := policy.Compile(p, n.facts)
	if err != nil {
		n.t.Fatalf("%v\n%s", err, text)
	}
	return ruleset
}

func (n *node) snapshot() *host.Snapshot {
	n.t.Helper()
	snapshot, err := lab.Get(n.Namespace, host.Read)
	n.must(err)
	return snapshot
}

// apply enforces a policy. A layer that is missing would leave the test to the other, so it is an error.
func (n *node) apply(text string) loader.Result {
	n.t.Helper()
	n.ruleset = n.compile(text)
	result := n.reapply()
	for _, warning := range result.Warnings {
		// XDP gives way to tc on devices that cannot have it, and on eth0 only for the sake of a device above it.
		if !strings.Contains(warning, "in place of xdp") || strings.HasPrefix(warning, `"eth0"`) && !strings.Contains(warning, "above") {
			n.t.Fatalf("not every layer is in place: %s", warning)
		}
	}
	return result
}

// reapply does what the daemon does when it wakes.
func (n *node) reapply() loader.Result {
	n.t.Helper()
	result, err := n.guard.Apply(n.ruleset, n.snapshot())
	n.must(err)
	return result
}

// ban replaces the bans, as the command does.
func (n *node) ban(bans ...policy.Ban) {
	n.t.Helper()
	slices.SortFunc(bans, func(a, b policy.Ban) int { return a.Prefix.Compare(b.Prefix) })
	bans = loader.Flatten(bans)
	n.must(n.guard.ChangeBans(n.bans, bans), n.guard.SpareOwnFlows(bans))
	n.bans = bans
}

// restart stands for a new process that takes over the policy in the kernel.
func (n *node) restart() {
	n.t.Helper()
	n.must(n.guard.Close())
	n.guard = n.newGuard()
}

func (n *node) status() loader.Status {
	n.t.Helper()
	status, err := n.guard.Status(n.ruleset, n.snapshot())
	n.must(err)
	return status
}

// inStep checks that the kernel is read back as holding the policy, and that applying it again does nothing.
func (n *node) inStep() {
	n.t.Helper()
	if status := n.status(); !status.Enforcing || len(status.Drift) > 0 || status.Digest != n.ruleset.Digest() {
		n.t.Errorf("the kernel is not in step: %+v", status)
	}
	if result := n.reapply(); result.Reloaded || len(result.Repairs) > 0 {
		n.t.Errorf("applying the same policy did something: %+v", result)
	}
}

// repairs checks that damage shows as drift, and that the next apply repairs it.
func (n *node) repairs() {
	n.t.Helper()
	if status := n.status(); len(status.Drift) == 0 {
		n.t.Errorf("the damage does not show: %+v", status)
	}
	if result := n.reapply(); len(result.Repairs) == 0 {
		n.t.Errorf("no repair was reported: %+v", result)
	}
	n.inStep()
}

// admitsGap checks that status owns up to an exception, named as in docs/gaps.md, that the test relies on.
func (n *node) admitsGap(name string) {
	n.t.Helper()
	if gaps := n.status().Gaps; !slices.ContainsFunc(gaps, func(gap loader.Gap) bool { return gap.Name == name }) {
		n.t.Errorf("status does not list the gap %q: %+v", name, gaps)
	}
}

func (n *node) fastPathOn(name string) loader.InterfaceStatus {
	n.t.Helper()
	for _, link := range n.status().Interfaces {
		if link.Name == name {
			return link
		}
	}
	return loader.InterfaceStatus{Name: name, FastPath: policy.NoFastPath}
}

// oneRule returns a policy with the standard zones and one rule, named "rule".
func oneRule(ports, allow string) string {
	return zones + fmt.Sprintf("rules: [{name: rule, ports: [%s], allow: [%s]}]\n", ports, allow)
}

// inGuest is set under `make test-vm`, whose kernels have every driver and run under slow emulation.
var inGuest = os.Getenv("PORTGUARD_TEST_VM") == "1"

// effort returns how often to repeat something: less often with -short and in a guest.
func effort(full, short int) int {
	if testing.Short() || inGuest {
		return short
	}
	return full
}
