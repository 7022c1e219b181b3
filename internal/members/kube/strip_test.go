package kube

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/yaml"
)

func joined(list []netip.Prefix) string {
	var words []string
	for _, prefix := range list {
		if words = append(words, prefix.String()); prefix.IsSingleIP() {
			words[len(words)-1] = prefix.Addr().String()
		}
	}
	return strings.Join(words, " ")
}

func decode(t testing.TB, k kind, text string) any {
	t.Helper()
	object := resources[k].object.DeepCopyObject()
	if err := yaml.Unmarshal([]byte(text), object); err != nil {
		t.Fatal(err)
	}
	return object
}

func TestStrip(t *testing.T) {
	annotated := func(annotations string) string { return "{metadata: {annotations: {" + annotations + "}}}" }
	podRange := func(cidr string) string { return `{spec: {podCIDRs: ["` + cidr + `"]}}` }
	for _, test := range []struct {
		name                       string
		kind                       kind
		object                     string
		addresses, ranges, refused string
	}{
		{
			name: "Calico's addresses, without their subnets",
			object: annotated(`projectcalico.org/IPv4Address: 10.0.0.5/24, projectcalico.org/IPv6Address: "fd00::5/64",
  projectcalico.org/IPv4IPIPTunnelAddr: 192.168.1.1, projectcalico.org/IPv4VXLANTunnelAddr: 192.168.1.2,
  projectcalico.org/IPv6WireguardInterfaceAddr: "fd00:ca1::3"`),
			addresses: "10.0.0.5 192.168.1.1 192.168.1.2 fd00::5 fd00:ca1::3",
		},
		{
			name:      "Cilium's annotations, old and new",
			object:    annotated(`network.cilium.io/ipv4-cilium-host: 10.8.0.9, io.cilium.network.ipv6-cilium-host: "fd08::9"`),
			addresses: "10.8.0.9 fd08::9",
		},
		{
			name: "Flannel's tunnel device",
			object: `{metadata: {annotations: {flannel.alpha.coreos.com/backend-type: vxlan, flannel.alpha.coreos.com/public-ip: 10.1.0.5}},
  spec: {podCIDRs: [10.244.1.0/24, "fd00:244::/64"]}}`,
			addresses: "10.1.0.5 10.244.1.0 fd00:244::", ranges: "10.244.1.0/24 fd00:244::/64",
		},
		{
			name:      "other spellings",
			object:    annotated(`alpha.kubernetes.io/provided-node-ip: " ::ffff:10.0.0.5, FD00::5 ,10.0.0.5,fe80::1%eth0,"`),
			addresses: "10.0.0.5 fd00::5 fe80::1",
		},
		{name: "a CIDR for an address", object: annotated(`projectcalico.org/IPv4Address: 0.0.0.0/0`), refused: `"0.0.0.0/0" (unspecified)`},
		{name: "mapped loopback", object: annotated(`projectcalico.org/IPv6Address: "::ffff:127.0.0.1"`), refused: `"::ffff:127.0.0.1" (loopback)`},
		{name: "broadcast", object: annotated(`projectcalico.org/IPv4Address: 255.255.255.255`), refused: `"255.255.255.255" (broadcast)`},
		{name: "text stays text", object: annotated(`projectcalico.org/IPv4Address: "a\nb"`), refused: `"a\nb" (not an address)`},
		{name: "host bits", object: podRange("10.244.1.9/16"), ranges: "10.244.0.0/16"},
		{name: "a mapped range", object: podRange("::ffff:10.244.1.0/120"), ranges: "10.244.1.0/24"},
		{name: "all of IPv4, mapped", object: podRange("::ffff:0.0.0.0/96"), refused: `"::ffff:0.0.0.0/96" (wider than /16)`},
		{name: "too wide for a node", object: podRange("10.0.0.0/15"), refused: `"10.0.0.0/15" (wider than /16)`},
		{name: "a multicast range", object: podRange("239.1.0.0/24"), refused: `"239.1.0.0/24" (multicast)`},
		{name: "a wide pool", kind: calicoPools, object: `{spec: {cidr: 10.0.0.0/8}}`, ranges: "10.0.0.0/8"},
		{name: "an absurd pool", kind: calicoPools, object: `{spec: {cidr: "2000::/3"}}`, refused: `"2000::/3" (wider than /32)`},
		{name: "all outside networks", kind: calicoV3Pools, object: `{spec: {cidr: 0.0.0.0/1, disabled: true, ipipMode: Never}}`},
		{name: "a pool in the newer group", kind: calicoV3Pools, object: `{spec: {cidr: 10.1.0.0/16}}`, ranges: "10.1.0.0/16"},
		{
			name:   "OVN-Kubernetes, without its tenants' networks",
			object: annotated(`k8s.ovn.org/node-subnets: '{"default":["10.128.0.0/23","fd01:0:0:1::/64"],"blue":["10.9.0.0/24"]}'`),
			ranges: "10.128.0.0/23 fd01:0:0:1::/64",
		},
		{name: "OVN-Kubernetes, older", object: annotated(`k8s.ovn.org/node-subnets: '{"default":"10.128.0.0/23"}'`), ranges: "10.128.0.0/23"},
		{name: "OVN-Kubernetes, damaged", object: annotated(`k8s.ovn.org/node-subnets: '[1]'`), refused: `"[1]" (not OVN's subnets)`},
		{
			name: "Cilium's ENI and Azure modes", kind: ciliumNodes,
			object: `{spec: {ipam: {pool: {10.64.3.9: {resource: eni-1}, 10.64.0.7: {}}, ipv6-pool: {"2001:db8::7": {}}}}}`,
			ranges: "10.64.0.7 10.64.3.9 2001:db8::7",
		},
		{name: "a pool being left", kind: calicoPools, object: `{spec: {cidr: 10.1.0.0/16, disabled: true, natOutgoing: true}}`, ranges: "10.1.0.0/16"},
		{
			name: "an API server that is not ready", kind: apiEndpoints,
			object: `{endpoints: [{addresses: [192.0.2.1], conditions: {ready: false}}]}`, addresses: "192.0.2.1",
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			object, err := meta.Accessor(decode(t, test.kind, test.object))
			if err != nil {
				t.Fatal(err)
			}
			r := strip(object)
			got := []string{joined(r.addresses), joined(r.ranges), strings.Join(r.refused, ", ")}
			if want := []string{test.addresses, test.ranges, test.refused}; !slices.Equal(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		})
	}
}

func TestManySmallEntriesAreBounded(t *testing.T) {
	var r record
	for i := range 2 * maxAddresses {
		r.addAddresses(fmt.Sprintf("fd00::%x", i+1))
		r.addRanges(perNode, fmt.Sprintf("fd00:%x::/48", i))
	}
	if len(r.addresses) != maxAddresses || len(r.ranges) != maxRanges || len(r.refused) != maxRefusals {
		t.Errorf("kept %d addresses, %d ranges and %d refusals", len(r.addresses), len(r.ranges), len(r.refused))
	}
}

func FuzzAdmit(f *testing.F) {
	for _, seed := range []string{"10.0.0.5/24", "::/0", "::ffff:0:0/96", "::ffff:0:0/95", "fe80::1%a,::1", "224.0.0.0/16", `{"default":["10.0.0.0/23"]}`, ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		var r record
		r.addAddresses(text)
		r.addRanges(perNode, text)
		r.readOVNSubnets(text)
		for _, p := range slices.Concat(r.addresses, r.ranges) {
			ip := p.Addr()
			if !p.IsValid() || p != p.Masked() || p.Bits() < perNode.v4 || ip.Is4In6() || ip.IsUnspecified() || ip.IsLoopback() || ip.IsMulticast() {
				t.Errorf("%q admits %s", text, p)
			}
		}
	})
}
