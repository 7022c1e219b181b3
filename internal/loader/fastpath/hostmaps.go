package fastpath

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/cilium/ebpf"

	"portguard/internal/addrset"
	"portguard/internal/host"
)

// The lengths of struct destination's parts, in bits.
const (
	versionBits     = 32
	destinationBits = versionBits + 128 + 32
)

const shortcutSlots = int(bpfConstantSHORTCUT_SLOTS)

// shortcut is the contents of one of the program's small tables that spare it a slower lookup.
type shortcut[V comparable] [shortcutSlots]V

// offer fills a slot if it is free.
func (s *shortcut[V]) offer(hash int, value V) {
	var free V
	if slot := &s[hash%shortcutSlots]; *slot == free {
		*slot = value
	}
}

func (s *shortcut[V]) write(g *generation, name string) error {
	m, err := g.openMap(name)
	if err != nil {
		return err
	}
	defer m.Close()
	keys := make([]uint32, shortcutSlots)
	for i := range keys {
		keys[i] = uint32(i)
	}
	if _, err := m.BatchUpdate(keys, s[:], nil); err != nil {
		return fmt.Errorf("write the map %s: %w", name, err)
	}
	return nil
}

// ownAddressesOf holds only global addresses: every pod brings a link-local one.
func ownAddressesOf(h *host.Snapshot) *shortcut[bpfOwnAddress] {
	forwarded := map[netip.Addr]bool{}
	for _, service := range h.Forwarded {
		forwarded[service.Addr] = true
	}
	var own shortcut[bpfOwnAddress]
	for _, prefix := range h.Local {
		if ip := prefix.Addr(); prefix.IsSingleIP() && ip.IsGlobalUnicast() && !forwarded[ip] {
			words, version := wordsOf(ip)
			entry := bpfOwnAddress{IpVersion: uint32(version)}
			entry.Address.Words = words
			hash := ip.As16()[15]
			if ip.Is6() {
				hash = ^hash // A node's IPv4 and IPv6 addresses often end alike.
			}
			own.offer(int(hash), entry)
		}
	}
	return &own
}

func ethernetDevicesOf(interfaces []*host.Interface) *shortcut[uint32] {
	var devices shortcut[uint32]
	for _, iface := range interfaces {
		if iface.Ethernet {
			devices.offer(iface.Index, uint32(iface.Index))
		}
	}
	return &devices
}

func destinationOf(ip netip.Addr, bits int) bpfDestination {
	words, version := wordsOf(ip)
	key := bpfDestination{PrefixBits: uint32(bits), IpVersion: uint32(version)}
	key.Address.Words = words
	return key
}

// destinationsOf gives the entries of the destinations map: whether each is local.
func destinationsOf(h *host.Snapshot, listed addrset.Set) map[bpfDestination]bool {
	entries := make(map[bpfDestination]bool, len(h.Local)+len(h.Forwarded))
	for _, prefix := range slices.AppendSeq(slices.Clone(h.Local), listed.Prefixes()) {
		entries[destinationOf(prefix.Addr(), versionBits+prefix.Bits())] = true
	}
	for _, service := range h.Forwarded {
		if listed.Contains(service.Addr) {
			continue
		}
		key := destinationOf(service.Addr, destinationBits)
		key.Protocol, key.Port = uint16(service.Protocol), networkOrder(service.Port)
		entries[key] = false
	}
	return entries
}

// tellFacts writes what switches the program's rarer paths on.
func (tx *Transaction) tellFacts() error {
	m, err := tx.target.openMap(bpfMapHostFacts)
	if err != nil {
		return err
	}
	defer m.Close()
	return m.Put(uint32(0), bpfHostFacts{
		DefersReplies: len(tx.plan.unrecorded(tx.target)) > 0, HasConntrackHelpers: tx.plan.host.ConntrackHelpers,
		HasForgedSources: len(tx.plan.forgedSources()) > 0,
	})
}

func readMap[K comparable, V any](g *generation, name string) (map[K]V, error) {
	m, err := g.openMap(name)
	if err != nil {
		return nil, err
	}
	defer m.Close()
	return entriesOf[K, V](m)
}

// syncHostMap adds before it deletes, so what both states hold is never missing.
func syncHostMap[K, V comparable](g *generation, name string, want map[K]V) error {
	m, err := g.openMap(name)
	if err != nil {
		return err
	}
	defer m.Close()
	have, err := entriesOf[K, V](m)
	if err != nil {
		return err
	}
	for key, value := range want {
		if old, found := have[key]; !found || old != value {
			if err := m.Put(key, value); err != nil {
				return fmt.Errorf("add to the map %s: %w", name, err)
			}
		}
	}
	for key := range have {
		if _, wanted := want[key]; !wanted {
			if err := m.Delete(key); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
				return fmt.Errorf("delete from the map %s: %w", name, err)
			}
		}
	}
	return nil
}
