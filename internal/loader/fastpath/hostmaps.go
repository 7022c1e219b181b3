package fastpath

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cilium/ebpf"

	"portguard/internal/host"
)

// The lengths of struct destination's parts, in bits.
const (
	versionBits     = 32
	destinationBits = versionBits + 128 + 32
)

func destinationOf(ip netip.Addr, bits int) bpfDestination {
	words, version := wordsOf(ip)
	key := bpfDestination{PrefixBits: uint32(bits), IpVersion: uint32(version)}
	key.Address.Words = words
	return key
}

// destinationsOf gives the entries of the destinations map: whether each is local.
func destinationsOf(h *host.Snapshot) map[bpfDestination]bool {
	entries := make(map[bpfDestination]bool, len(h.Local)+len(h.Forwarded))
	for _, prefix := range h.Local {
		entries[destinationOf(prefix.Addr(), versionBits+prefix.Bits())] = true
	}
	for _, service := range h.Forwarded {
		key := destinationOf(service.Addr, destinationBits)
		key.Protocol, key.Port = uint16(service.Protocol), networkOrder(service.Port)
		entries[key] = false
	}
	return entries
}

func readHostMap[K comparable, V any](g *generation, name string) (map[K]V, error) {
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
