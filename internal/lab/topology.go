package lab

import (
	"errors"
	"net/netip"
)

// Host is a namespace with an address of each IP version on its eth0.
type Host struct {
	*Namespace
	V4, V6 netip.Addr
}

// Addrs returns the IPv4 and the IPv6 address.
func (h *Host) Addrs() []netip.Addr { return []netip.Addr{h.V4, h.V6} }

// The ranges of a Topology.
const (
	Nodes4 = "10.0.0.0/24"
	Nodes6 = "fd00::/64"
	Pods4  = "10.244.0.0/16"
	Pods6  = "fd00:244::/48"
)

// PodLink is the node's end of the link to the pod, named as a CNI would.
const PodLink = "veth1a2b3c4d"

// The node's addresses on PodLink.
const (
	podGateway4 = "10.244.1.1"
	podGateway6 = "fd00:244:0:1::1"
)

// Topology is a node, a pod that it routes for, and two machines that reach both through the node's eth0.
//
//	Member    10.0.0.6     fd00::6          ─┐
//	Outsider  203.0.113.9  2001:db8:bad::9  ─┤ Switch
//	Node      10.0.0.5     fd00::5          ─┘
//	 └─ Pod   10.244.1.7   fd00:244:0:1::7
type Topology struct {
	Node, Member, Outsider, Pod *Host
	// Switch holds the bridge br0, whose ports are named node, member and outsider.
	Switch *Namespace

	namespaces []*Namespace
}

// NewTopology builds a Topology that is ready to carry packets.
func NewTopology() (*Topology, error) {
	host := func(v4, v6 string) *Host { return &Host{V4: netip.MustParseAddr(v4), V6: netip.MustParseAddr(v6)} }
	t := &Topology{
		Node:     host("10.0.0.5", "fd00::5"),
		Member:   host("10.0.0.6", "fd00::6"),
		Outsider: host("203.0.113.9", "2001:db8:bad::9"),
		Pod:      host("10.244.1.7", "fd00:244:0:1::7"),
	}
	if err := t.build(); err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

func (t *Topology) build() (err error) {
	for _, ns := range []**Namespace{&t.Switch, &t.Node.Namespace, &t.Member.Namespace, &t.Outsider.Namespace, &t.Pod.Namespace} {
		if *ns, err = NewNamespace(); err != nil {
			return err
		}
		t.namespaces = append(t.namespaces, *ns)
	}
	return errors.Join(
		t.Switch.Bridge("br0"),
		t.plug(t.Node, "node"),
		t.plug(t.Member, "member"),
		t.plug(t.Outsider, "outsider"),
		t.Member.routeVia(t.Node.V4.String(), Pods4, t.Node.V6.String(), Pods6),
		t.Outsider.routeVia(t.Node.V4.String(), Pods4, t.Node.V6.String(), Pods6),

		t.Node.Sysctl("net.ipv4.ip_forward=1", "net.ipv6.conf.all.forwarding=1"),
		t.Pod.connect(t.Node.Namespace, PodLink),
		t.Node.Address(PodLink, podGateway4+"/24", podGateway6+"/64"),
		t.Pod.routeVia(podGateway4, "0.0.0.0/0", podGateway6, "::/0"),
	)
}

// plug connects a host to the switch, and has it look for every address there.
func (t *Topology) plug(h *Host, port string) error {
	return errors.Join(h.connect(t.Switch, port), t.Switch.Enslave("br0", port), h.routeVia("", "0.0.0.0/0", "", "::/0"))
}

func (h *Host) connect(to *Namespace, name string) error {
	if err := Veth(h.Namespace, "eth0", to, name); err != nil {
		return err
	}
	return h.Address("eth0", h.V4.String()+"/24", h.V6.String()+"/64")
}

func (h *Host) routeVia(gateway4, destination4, gateway6, destination6 string) error {
	return errors.Join(h.Route("eth0", gateway4, destination4), h.Route("eth0", gateway6, destination6))
}

// Close lets go of every namespace.
func (t *Topology) Close() (err error) {
	for _, ns := range t.namespaces {
		err = errors.Join(err, ns.Close())
	}
	return err
}
