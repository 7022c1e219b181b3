package nft

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

const (
	member4, member6     = "10.0.0.6", "fd00::6"
	outsider4, outsider6 = "203.0.113.9", "2001:db8:bad::9"
	node4, node6         = "10.0.0.5", "fd00::5"
	device               = "tun0"

	guardedPort, auditedPort, openPort = 8472, 4789, 9999
)

// node is a namespace with a tun device. The kernel has judged a packet by the time that its write returns.
type node struct {
	*lab.Namespace
	t     testing.TB
	tun   *lab.Tap
	table *Table
}

func newNode(t testing.TB) *node {
	n := &node{Namespace: labtest.Namespace(t), t: t, table: New()}
	n.tun = labtest.Keep(t, func() (*lab.Tap, error) { return n.Tun(device, node4+"/24", node6+"/64") })
	return n
}

func inside[T any](n *node, do func() (T, error)) T {
	n.t.Helper()
	value, err := lab.Get(n.Namespace, do)
	labtest.Check(n.t, err)
	return value
}

func (n *node) apply(want layer.Want) bool {
	n.t.Helper()
	result := inside(n, func() (Result, error) { return n.table.Apply(want) })
	if len(result.Warnings) > 0 {
		n.t.Fatalf("warnings: %q", result.Warnings)
	}
	return result.Changed
}

func (n *node) inspect(table *Table, want layer.Want) layer.Reading {
	n.t.Helper()
	return inside(n, func() (layer.Reading, error) { return table.Inspect(want) })
}

func (n *node) count(rule string) layer.Count {
	n.t.Helper()
	return inside(n, n.table.Counts)[policy.IDOf(rule)]
}

func (n *node) listTable() (found *listing) {
	n.t.Helper()
	labtest.Check(n.t, n.Do(func() error {
		return withConn(func(c *conn) (err error) {
			found, err = c.listTable()
			return err
		})
	}))
	return found
}

func (n *node) tryNft(script string) (string, error) {
	var out strings.Builder
	file := n.t.TempDir() + "/script"
	labtest.Check(n.t, os.WriteFile(file, []byte(script+"\n"), 0o600))
	cmd := exec.CommandContext(n.t.Context(), labtest.NeedProgram(n.t, "nft"), "-f", file)
	cmd.Stdout, cmd.Stderr = &out, &out
	err := n.Run(cmd)
	return out.String(), err
}

func (n *node) nft(format string, args ...any) string {
	n.t.Helper()
	out, err := n.tryNft(fmt.Sprintf(format, args...))
	if err != nil {
		n.t.Fatalf("nft: %v\n%s", err, out)
	}
	return out
}

// verdict sends a packet, and returns what the table's counters say became of it.
func (n *node) verdict(packet []byte) (action policy.Action, rule policy.RuleID) {
	n.t.Helper()
	before := inside(n, n.table.Counts)
	n.send(packet)
	action = policy.Pass
	for id, after := range inside(n, n.table.Counts) {
		switch was := before[id]; {
		case after == was:
			continue
		case action != policy.Pass || after.Dropped+after.Audited != was.Dropped+was.Audited+1:
			n.t.Fatalf("one packet was counted more than once: %x", packet)
		case after.Dropped > was.Dropped:
			action, rule = policy.Drop, id
		default:
			action, rule = policy.Audited, id
		}
	}
	return action, rule
}

func (n *node) expect(want policy.Action, packet []byte) {
	n.t.Helper()
	if got, _ := n.verdict(packet); got != want {
		n.t.Errorf("%s, want %s: %x", got, want, packet)
	}
}

// expectUnder wants a packet counted under the rule.
func (n *node) expectUnder(rule string, want policy.Action, packet []byte) {
	n.t.Helper()
	if got, id := n.verdict(packet); got != want || id != policy.IDOf(rule) {
		n.t.Errorf("%s, want %s under %s: %x", got, want, rule, packet)
	}
}

// expectSample checks the verdicts of sample().
func (n *node) expectSample() {
	n.t.Helper()
	for member, outsider := range map[string]string{member4: outsider4, member6: outsider6} {
		n.expect(policy.Pass, udp(member, guardedPort))
		n.expect(policy.Drop, udp(outsider, guardedPort))
		n.expect(policy.Audited, udp(outsider, auditedPort))
		n.expect(policy.Pass, udp(outsider, openPort))
	}
}

func (n *node) send(packets ...[]byte) {
	n.t.Helper()
	for _, packet := range packets {
		_, err := n.tun.Write(packet)
		labtest.Check(n.t, err)
	}
}

func members(prefixes ...string) addrset.Set {
	var b addrset.Builder
	for _, prefix := range prefixes {
		b.AddPrefix(netip.MustParsePrefix(prefix))
	}
	return b.Set()
}

func port(protocol policy.Protocol, number uint16) policy.PortRange {
	return policy.PortRange{Protocol: protocol, First: number, Last: number}
}

func sample() layer.Want { return sampleWith(members("10.0.0.0/24", "fd00::/64")) }

func sampleWith(nodes addrset.Set) layer.Want {
	return layer.Want{Host: &host.Snapshot{}, Ruleset: &policy.Ruleset{
		Mode:   policy.Enforce,
		IPSets: []policy.IPSet{{Name: "nodes", Members: nodes}},
		Rules: []policy.Rule{
			{Name: "private", Mode: policy.Enforce, IPSets: []int{0}, Ports: []policy.PortRange{
				{Protocol: policy.TCP, First: 10248, Last: 10255}, port(policy.UDP, guardedPort), port(unix.IPPROTO_IPIP, 0),
			}},
			{Name: "trial", Mode: policy.Audit, IPSets: []int{0}, Ports: []policy.PortRange{port(policy.UDP, auditedPort)}},
		},
	}}
}

func compiled(t testing.TB, keys string) layer.Want {
	t.Helper()
	return layer.Want{Host: &host.Snapshot{}, Ruleset: policytest.CompileKeys(t, keys, policy.Facts{})}
}

// scaled cuts a size under emulation.
func scaled(size int) int {
	if os.Getenv("PORTGUARD_TEST_VM") != "" {
		return size / 10
	}
	return size
}

// udp returns a datagram to the node.
func udp(source string, port uint16) []byte {
	return toNode(netip.MustParseAddr(source), policy.UDP, transport(policy.UDP, port))
}

// transport returns a header with no checksum. For TCP it is a SYN.
func transport(protocol policy.Protocol, port uint16) []byte {
	header := append(portKey(40000), portKey(port)...)
	if protocol == policy.UDP {
		return append(header, 0, 8, 0, 0)
	}
	return append(header, 0, 0, 0, 1, 0, 0, 0, 0, 0x50, 0x02, 0xff, 0xff, 0, 0, 0, 0)
}

func toNode(source netip.Addr, protocol policy.Protocol, payload []byte) []byte {
	destination := node6
	if source.Is4() {
		destination = node4
	}
	return ipPacket(source, netip.MustParseAddr(destination), protocol, 0, payload)
}

// ipPacket builds a packet. If fragment is not zero, it is IPv4's field of flags and offset, or its like in IPv6.
func ipPacket(source, destination netip.Addr, protocol policy.Protocol, fragment uint16, payload []byte) []byte {
	addresses := append(source.AsSlice(), destination.AsSlice()...)
	if source.Is6() {
		if fragment != 0 {
			payload = join([]byte{byte(protocol), 0}, portKey(fragment<<3|fragment>>13&1), []byte{0, 0, 0, 1}, payload)
			protocol = unix.IPPROTO_FRAGMENT
		}
		return join([]byte{0x60, 0, 0, 0}, portKey(uint16(len(payload))), []byte{byte(protocol), 64}, addresses, payload)
	}
	header := join([]byte{0x45, 0}, portKey(uint16(20+len(payload))), []byte{0, 1}, portKey(fragment), []byte{64, byte(protocol), 0, 0}, addresses)
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	binary.BigEndian.PutUint16(header[10:], ^uint16((sum-1)%0xffff+1))
	return append(header, payload...)
}
