package fastpath

import (
	"errors"
	"fmt"
	"math"
	"net/netip"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

var _ layer.Bans = (*Path)(nil)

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

func clearEnded(m *ebpf.Map) error {
	held, err := entriesOf[bpfPrefix, bpfBan](m)
	now := uint64(time.Since(bootTime()))
	for key, value := range held {
		if value.EndsNs <= now {
			err = errors.Join(err, m.Delete(key))
		}
	}
	return err
}

// Bans implements layer.Bans.
func (p *Path) Bans() (bans []policy.Ban, err error) {
	boot := bootTime()
	now := uint64(time.Since(boot))
	for _, name := range banMaps {
		held, readErr := readPersistent[bpfPrefix, bpfBan](p, name)
		err = errors.Join(err, readErr)
		for key, value := range held {
			ip := addrFrom(key.Address.Words, uint8(key.IpVersion))
			ban := policy.Ban{Prefix: netip.PrefixFrom(ip, min(int(key.PrefixBits)-versionBits, ip.BitLen()))}
			if value.EndsNs != never {
				ban.Until = boot.Add(time.Duration(value.EndsNs))
			}
			if value.EndsNs > now {
				bans = append(bans, ban)
			}
		}
	}
	return bans, err
}

func (p *Path) holdsBans() bool {
	kinds, _ := readPersistent[uint32, bpfBanKind](p, bpfMapBanKinds)
	return kinds[0] != 0
}
