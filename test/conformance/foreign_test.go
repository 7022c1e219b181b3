package conformance

import (
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/binaryutil"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
)

// foreignTable stands for the table of kube-proxy, a CNI or another firewall.
var foreignTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "foreign"}

// nftables runs one transaction in a namespace.
func (n *node) nftables(ns *lab.Namespace, build func(*nftables.Conn)) {
	n.t.Helper()
	conn, err := nftables.New(nftables.WithNetNSFd(ns.FD()))
	n.must(err)
	build(conn)
	n.must(conn.Flush())
}

func (n *node) foreignRule(ns *lab.Namespace, chain nftables.Chain, exprs ...expr.Any) {
	n.t.Helper()
	chain.Table = foreignTable
	n.nftables(ns, func(conn *nftables.Conn) {
		conn.AddTable(foreignTable)
		conn.AddRule(&nftables.Rule{Table: foreignTable, Chain: conn.AddChain(&chain), Exprs: exprs})
	})
}

// portIs matches a transport header's source port, at offset 0, or destination port, at offset 2.
func portIs(offset uint32, port uint16) []expr.Any {
	return []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: 2},
		&expr.Cmp{Register: 1, Data: binaryutil.BigEndian.PutUint16(port)},
	}
}

func portInto(register uint32, port uint16) expr.Any {
	return &expr.Immediate{Register: register, Data: binaryutil.BigEndian.PutUint16(port)}
}

// dnat sends what arrives for a port on to another address and port, as a NodePort does.
func (n *node) dnat(ns *lab.Namespace, port uint16, to netip.AddrPort) {
	n.t.Helper()
	version := byte(unix.NFPROTO_IPV4)
	if to.Addr().Is6() {
		version = unix.NFPROTO_IPV6
	}
	n.foreignRule(ns, nftables.Chain{
		Name: "services", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityNATDest,
	}, append(portIs(2, port),
		&expr.Meta{Key: expr.MetaKeyNFPROTO, Register: 1}, &expr.Cmp{Register: 1, Data: []byte{version}},
		&expr.Immediate{Register: 1, Data: to.Addr().AsSlice()}, portInto(2, to.Port()),
		&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(version), RegAddrMin: 1, RegProtoMin: 2, Specified: true},
	)...)
}

// masquerade makes what leaves for a port come from the namespace's own address and from sourcePort.
func (n *node) masquerade(ns *lab.Namespace, port, sourcePort uint16) {
	n.t.Helper()
	n.foreignRule(ns, nftables.Chain{
		Name: "masquerading", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	}, append(portIs(2, port), portInto(1, sourcePort), &expr.Masq{ToPorts: true, RegProtoMin: 1})...)
}

// masqueradeAll hides all that leaves by the node's eth0 behind its address, as Docker does.
func (n *node) masqueradeAll() {
	n.t.Helper()
	n.foreignRule(n.Namespace, nftables.Chain{
		Name: "masquerading", Type: nftables.ChainTypeNAT,
		Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	}, &expr.Meta{Key: expr.MetaKeyOIFNAME, Register: 1}, &expr.Cmp{Register: 1, Data: []byte("eth0\x00")}, &expr.Masq{})
}

// helpTFTP gives the node's TFTP requests conntrack's helper, as firewalld does.
func (n *node) helpTFTP() {
	n.t.Helper()
	n.nftables(n.Namespace, func(conn *nftables.Conn) {
		conn.AddObj(&nftables.NamedObj{
			Table: conn.AddTable(foreignTable), Name: "tftp", Type: nftables.ObjTypeCtHelper,
			Obj: &expr.CtHelper{Name: "tftp", L3Proto: unix.NFPROTO_INET, L4Proto: unix.IPPROTO_UDP},
		})
	})
	n.foreignRule(n.Namespace, nftables.Chain{Name: "helping", Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityFilter},
		append(portIs(2, 69), &expr.Objref{Type: int(nftables.ObjTypeCtHelper), Name: "tftp"})...)
	n.track()
}

// notrack exempts one of the node's ports from connection tracking, as Calico does for VXLAN.
func (n *node) notrack(port uint16) {
	n.t.Helper()
	n.foreignRule(n.Namespace,
		nftables.Chain{Name: "raw-in", Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw},
		append(portIs(2, port), &expr.Notrack{})...)
	n.foreignRule(n.Namespace,
		nftables.Chain{Name: "raw-out", Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityRaw},
		append(portIs(0, port), &expr.Notrack{})...)
}

// track switches connection tracking on, as kube-proxy does on any real node.
func (n *node) track() {
	n.t.Helper()
	n.foreignRule(n.Namespace,
		nftables.Chain{Name: "tracking", Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityFilter},
		&expr.Ct{Key: expr.CtKeySTATE, Register: 1})
}

// forgetFlows empties the connection-tracking table.
func (n *node) forgetFlows() {
	n.t.Helper()
	n.must(n.Do(func() error { return netlink.ConntrackTableFlush(netlink.ConntrackTable) }))
}
