package advise

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

func link(index int, name string, addresses ...string) host.Interface {
	l := host.Interface{Index: index, Name: name}
	for _, address := range addresses {
		l.Addresses = append(l.Addresses, netip.MustParsePrefix(address))
	}
	return l
}

func heldBy(port uint16, process string) inventory.Listener {
	l := listener(port, port, "0.0.0.0")
	l.Process = host.Process{PID: 7, Name: process}
	return l
}

func checkItems(t *testing.T, what string, items []Item, want ...string) {
	t.Helper()
	var got []string
	for _, item := range items {
		got = append(got, item.Value)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestProposalForAK3sNode(t *testing.T) {
	h := &host.Snapshot{Interfaces: []host.Interface{
		link(2, "wan", "203.0.113.5/24", "2001:db8::5/64", "fe80::1/64"),
		link(3, "lan", "10.0.0.5/24", "10.0.0.50/32", "fd00::5/64"),
		link(4, "cni0", "10.42.0.1/24"),
		link(5, "flannel.1", "10.42.0.0/32"),
		link(6, host.ServiceLink, "10.43.0.1/32"),
		link(7, "docker0", "172.17.0.1/16"),
	}}
	var routes []host.Route
	for to, index := range map[string]int{"0.0.0.0/0": 2, "198.51.100.0/24": 5, "10.0.0.0/24": 3, "10.9.0.0/16": 3} {
		routes = append(routes, host.Route{To: netip.MustParsePrefix(to), Interface: index})
	}
	for node := range 20 {
		routes = append(routes, host.Route{To: netip.MustParsePrefix(fmt.Sprintf("10.42.%d.0/24", node)), Interface: 5})
	}
	local := heldBy(5432, "postgres")
	local.LocalOnly = true
	d := NewDraft(&Host{Snapshot: h, Listeners: []inventory.Listener{
		heldBy(22, "sshd"), heldBy(2379, "k3s-server"), heldBy(6379, "redis"), heldBy(6379, "docker-proxy"), heldBy(10250, "k3s-server"), local,
	}}, routes, false)

	checkItems(t, "profiles", d.Profiles, "k3s")
	checkItems(t, "nodes", d.Nodes, "10.0.0.0/24", "fd00::/64")
	checkItems(t, "pods", d.Pods, "10.42.0.0/19", "172.17.0.0/16")
	checkItems(t, "routed", d.Routed, "10.9.0.0/16")
	checkItems(t, "open", d.Open, "22/tcp")
	if diff := cmp.Diff([]DraftRule{{Name: "redis", Ports: []string{"6379/tcp"}, Allow: []string{"cluster"}, Reason: `redis, process "redis"`}}, d.Rules); diff != "" {
		t.Errorf("rules (-want +got):\n%s", diff)
	}
	rs := policytest.Compile(t, string(d.Text()))
	for source, want := range map[string]policy.Action{"10.42.7.7": policy.Pass, "fd00::6": policy.Pass, "203.0.113.6": policy.Audited, "10.9.0.1": policy.Audited} {
		if got := rs.Judge(policy.Packet{Source: netip.MustParseAddr(source), Protocol: policy.TCP, Port: 6379, Interface: "lan"}).Action; got != want {
			t.Errorf("%s: got %s, want %s", source, got, want)
		}
	}
}

func TestEverySignNamesAProfile(t *testing.T) {
	for _, s := range knownSigns {
		if len(rulesOf(s.profile)) == 0 {
			t.Errorf("there is no profile %q", s.profile)
		}
	}
}

func TestABareHostGetsAValidPolicy(t *testing.T) {
	rs := policytest.Compile(t, string(NewDraft(hostWith(), nil, false).Text()))
	if rs.Mode != policy.Audit || len(rs.Rules) == 0 || len(rs.Warnings) > 0 {
		t.Errorf("got %+v", rs)
	}
}

func FuzzNamesStayText(f *testing.F) {
	for _, name := range []string{"\nmode: enforce", "\u2028fastPath: xdp", "\u0085a: b", "\x1b[2J\xff", `"#: [`, "\r- any"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		digest := func(name string) string {
			h := &host.Snapshot{Interfaces: []host.Interface{link(1, "eth"+name, "10.0.0.5/24"), link(2, "cali"+name, "10.1.0.1/24")}}
			routes := []host.Route{{To: netip.MustParsePrefix("10.9.0.0/16"), Interface: 1}}
			d := NewDraft(&Host{Snapshot: h, Listeners: []inventory.Listener{heldBy(80, "web"+name), heldBy(10250, "kubelet"+name)}}, routes, true)
			return policytest.Compile(t, string(d.Text())).Digest()
		}
		if digest(name) != digest("") {
			t.Errorf("the name %q changed the policy", name)
		}
	})
}

func TestWriteReplacesOnlyWhenAsked(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	path, alias := filepath.Join(dir, "config.yaml"), filepath.Join(dir, "alias.yaml")
	holds := func(want string) {
		t.Helper()
		if got, err := os.ReadFile(path); err != nil || !slices.Equal(got, []byte(want)) {
			t.Errorf("the file holds %q (%v), want %q", got, err, want)
		}
	}
	labtest.Check(t, WriteDraft(path, []byte("first"), false), os.Chmod(path, 0o600), os.Symlink(path, alias))
	for _, name := range []string{path, alias} {
		if err := WriteDraft(name, []byte("second"), false); !errors.Is(err, fs.ErrExist) {
			t.Errorf("%s: got %v", name, err)
		}
	}
	holds("first")
	labtest.Check(t, WriteDraft(alias, []byte("third"), true))
	holds("third")
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the permissions were not kept: %v, %v", info, err)
	}
	if err := WriteDraft(dir, nil, true); err == nil {
		t.Error("a directory was replaced")
	}
}
