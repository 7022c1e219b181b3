package fastpath

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"path/filepath"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// never is the end of a ban that has none.
const never = math.MaxUint64

var banMaps = map[bpfBanKind]string{bpfBanKindADDRESS_BANS: bpfMapBannedAddresses, bpfBanKindNETWORK_BANS: bpfMapBannedNetworks}

func kindOf(prefix netip.Prefix) bpfBanKind {
	if prefix.IsSingleIP() {
		return bpfBanKindADDRESS_BANS
	}
	return bpfBanKindNETWORK_BANS
}

// keyOfBan gives an address the length with which the program looks it up, since a hash map compares that too.
func keyOfBan(prefix netip.Prefix) bpfPrefix {
	key := keyOfPrefix(prefix)
	if prefix.IsSingleIP() {
		key.PrefixBits = versionBits + 128
	}
	return key
}

// ChangeBans implements layer.Bans.
func (p *Path) ChangeBans(change layer.BanChange) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !allPinned(p.dir, []string{currentDir}) && !p.hasNext() {
		return nil
	}
	kinds, err := p.persistentMap(bpfMapBanKinds)
	if kinds == nil {
		return err
	}
	defer kinds.Close()
	var inUse bpfBanKind
	err = errors.Join(kinds.Lookup(uint32(0), &inUse), p.record(change.Flows))
	for _, ban := range change.Set {
		inUse |= kindOf(ban.Prefix)
	}
	for kind := range banMaps {
		err = errors.Join(err, p.changeBansOf(kind, change))
	}
	if err = errors.Join(err, kinds.Put(uint32(0), inUse)); err != nil {
		return fmt.Errorf("change the fast path's bans: %w", err)
	}
	return nil
}

func (p *Path) changeBansOf(kind bpfBanKind, change layer.BanChange) error {
	m, err := p.requirePersistent(banMaps[kind])
	if err != nil {
		return err
	}
	defer m.Close()
	for _, prefix := range change.Lift {
		if kindOf(prefix) == kind {
			if err := m.Delete(keyOfBan(prefix)); err != nil && !errors.Is(err, ebpf.ErrKeyNotExist) {
				return err
			}
		}
	}

	var keys []bpfPrefix
	var values []bpfBan
	boot := bootTime()
	for _, ban := range change.Set {
		if kindOf(ban.Prefix) == kind {
			end := uint64(never)
			if !ban.Until.IsZero() {
				end = uint64(max(ban.Until.Sub(boot), 0))
			}
			key := keyOfBan(ban.Prefix)
			keys, values = append(keys, key), append(values, bpfBan{EndsNs: end, PrefixBits: uint64(key.PrefixBits)})
		}
	}
	if len(keys) == 0 {
		return nil
	}
	if _, err = m.BatchUpdate(keys, values, nil); errors.Is(err, unix.E2BIG) || errors.Is(err, unix.ENOSPC) {
		if err = clearEnded(m); err == nil {
			_, err = m.BatchUpdate(keys, values, nil)
		}
	}
	return err
}

// eachBan reads in batches, since a system call for each of so many takes most of a second.
func eachBan(m *ebpf.Map, visit func(key bpfPrefix, end time.Time)) error {
	const batchSize = 4096
	keys, values, boot := make([]bpfPrefix, batchSize), make([]bpfBan, batchSize), bootTime()
	for cursor := new(ebpf.MapBatchCursor); ; {
		count, err := m.BatchLookup(cursor, keys, values, nil)
		for i, value := range values[:count] {
			var end time.Time
			if value.EndsNs != never {
				end = boot.Add(time.Duration(value.EndsNs))
			}
			visit(keys[i], end)
		}
		if errors.Is(err, ebpf.ErrKeyNotExist) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read the fast path's bans: %w", err)
		}
	}
}

func hasEnded(end, now time.Time) bool { return !end.IsZero() && !end.After(now) }

func clearEnded(m *ebpf.Map) error {
	var ended []bpfPrefix
	now := time.Now()
	err := eachBan(m, func(key bpfPrefix, end time.Time) {
		if hasEnded(end, now) {
			ended = append(ended, key)
		}
	})
	if err == nil && len(ended) > 0 {
		_, err = m.BatchDelete(ended, nil)
	}
	return err
}

// Bans implements layer.Bans.
func (p *Path) Bans() ([]policy.Ban, error) {
	var bans []policy.Ban
	now := time.Now()
	for _, name := range banMaps {
		m, err := p.persistentMap(name)
		if m == nil {
			return nil, err
		}
		defer m.Close()
		err = eachBan(m, func(key bpfPrefix, end time.Time) {
			if ip := addrFrom(key.Address.Words, uint8(key.IpVersion)); !hasEnded(end, now) {
				bans = append(bans, policy.Ban{Prefix: netip.PrefixFrom(ip, min(int(key.PrefixBits)-versionBits, ip.BitLen())), Until: end})
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return bans, nil
}

func banPins() []string {
	return []string{persistentPins[bpfMapBanKinds], persistentPins[bpfMapBannedAddresses], persistentPins[bpfMapBannedNetworks]}
}

func (p *Path) holdsBans() bool {
	kinds, _ := readPersistent[uint32, bpfBanKind](p, bpfMapBanKinds)
	return kinds[0] != 0
}

func (p *Path) forgetBans() (err error) {
	for _, pin := range banPins() {
		if allPinned(p.pin(persistentDir), []string{pin}) { // A read-only /sys would fail even on a missing one.
			err = errors.Join(err, os.Remove(filepath.Join(p.pin(persistentDir), pin)))
		}
	}
	return err
}
