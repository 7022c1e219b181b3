package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/loader"
	"portguard/internal/policy"
)

const device = "eth0"

var (
	nodeMAC   = net.HardwareAddr{2, 0, 0, 0, 0, 5}
	routerMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}
)

// node is a namespace with one tap device. A tap runs XDP before it builds an skb, as a driver does,
// and handles each packet in the thread that writes it.
type node struct {
	*lab.Namespace
	tap *lab.Tap
	// sockets holds a UDP socket for each port of the workloads.
	sockets map[uint16]*net.UDPConn
	guard   *loader.Guard
	undo    []func() error
}

// withNode gives use a new node, and removes it afterwards.
func (b *bench) withNode(use func(*node) error) error {
	n, err := b.newNode()
	if err != nil {
		return err
	}
	return errors.Join(use(n), n.close())
}

// withGuarded gives use a node under each guard, once prepare has seen it, and removes them afterwards.
func (b *bench) withGuarded(ctx context.Context, z *zone, guards []guard, prepare func(*node) error, use func([]*node) error) (err error) {
	var nodes []*node
	for _, g := range guards {
		n, failed := b.newNode()
		if failed != nil {
			return failed
		}
		defer func() { err = errors.Join(err, n.close()) }()
		if err := errors.Join(prepare(n), g.install(ctx, n, z)); err != nil {
			return fmt.Errorf("%s: %w", g.title, err)
		}
		nodes = append(nodes, n)
	}
	return use(nodes)
}

func (b *bench) newNode() (*node, error) {
	ns, err := lab.NewNamespace()
	if err != nil {
		return nil, err
	}
	n := &node{Namespace: ns, sockets: map[uint16]*net.UDPConn{}, undo: []func() error{ns.Close}}
	if err := n.setUp(b.bpffs); err != nil {
		return nil, errors.Join(err, n.close())
	}
	return n, nil
}

func (n *node) setUp(bpffs string) (err error) {
	if n.tap, err = n.Tap(device); err != nil {
		return err
	}
	n.keep(n.tap)
	link, err := n.Link(device)
	if err != nil {
		return err
	}
	err = errors.Join(n.Netlink.LinkSetHardwareAddr(link, nodeMAC), n.Address(device, "10.0.0.5/24", "fd00::5/64"))
	for router, all := range map[string]string{"10.0.0.1": "0.0.0.0/0", "fd00::1": "::/0"} {
		neighbour := &netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: net.ParseIP(router), HardwareAddr: routerMAC}
		err = errors.Join(err, n.Netlink.NeighAdd(neighbour), n.Route(device, router, all))
	}
	if err != nil {
		return err
	}
	// Nobody reads these sockets, so a delivered datagram ends at a full buffer.
	for _, port := range []uint16{overlayPort, openPort} {
		socket, err := n.ListenUDP(port)
		if err != nil {
			return err
		}
		n.keep(socket)
		n.sockets[port] = socket
	}
	if n.guard, err = lab.Get(n.Namespace, func() (*loader.Guard, error) { return loader.New(bpffs) }); err == nil {
		n.undo = append(n.undo, n.guard.Close, n.guard.Remove)
	}
	return err
}

func (n *node) keep(c io.Closer) { n.undo = append(n.undo, c.Close) }

func (n *node) close() (err error) {
	for _, undo := range slices.Backward(n.undo) {
		err = errors.Join(err, undo())
	}
	return err
}

// enforce applies the ruleset, and insists on every layer that it names.
func (n *node) enforce(rs *policy.Ruleset) error {
	h, err := lab.Get(n.Namespace, host.Read)
	if err != nil {
		return err
	}
	result, err := n.guard.Apply(rs, h)
	if err == nil && len(result.Warnings) > 0 {
		err = fmt.Errorf("portguard warns: %s", strings.Join(result.Warnings, "; "))
	}
	return err
}

// run runs a program in the namespace.
func (n *node) run(ctx context.Context, input []byte, command ...string) (*os.ProcessState, error) {
	cmd := exec.CommandContext(ctx, command[0], command[1:]...)
	var output bytes.Buffer
	cmd.Stdin, cmd.Stdout, cmd.Stderr = bytes.NewReader(input), &output, &output
	err := n.Run(cmd)
	if errors.Is(err, exec.ErrNotFound) {
		return nil, fmt.Errorf("%w: install nftables, iptables, ipset and time, or choose with -guards and -parts", err)
	} else if err != nil {
		return nil, fmt.Errorf("%s: %w: %.500s", strings.Join(command, " "), err, &output)
	}
	return cmd.ProcessState, nil
}

// delivered returns how many packets IP has handed to a transport protocol.
func (n *node) delivered(f addrset.Family) (int, error) {
	text, err := lab.Get(n.Namespace, func() ([]byte, error) {
		return os.ReadFile("/proc/thread-self/net/" + byFamily(f, "snmp", "snmp6"))
	})
	if err != nil {
		return 0, err
	}
	// IPv4 has a line of names and then one of values; IPv6 has a name and a value on each line.
	firstLine, _, _ := strings.Cut(string(text), "\n")
	fields := strings.Fields(string(text))
	name := slices.Index(fields, byFamily(f, "InDelivers", "Ip6InDelivers"))
	return strconv.Atoi(fields[name+byFamily(f, len(strings.Fields(firstLine)), 1)])
}
