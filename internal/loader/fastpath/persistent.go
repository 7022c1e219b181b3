package fastpath

import (
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// persistentPins names the pin of each map that outlasts generations. A map whose key or value
// changes gets a new name, since sizes alone do not show such a change.
var persistentPins = map[string]string{
	bpfMapCounts:          "counts-v1",
	bpfMapAuditedSources:  "sightings-v1",
	bpfMapNewSources:      "new-sources-v1",
	bpfMapOwnConnections:  "own-connections-v1",
	bpfMapOwnFlows:        "own-flows-v1",
	bpfMapOwnPorts:        "own-ports-v1",
	bpfMapPeerFlows:       "peer-flows-v1",
	bpfMapEvents:          "events-v1",
	bpfMapLastEvent:       "last-event-v1",
	bpfMapEventBudgets:    "event-budgets-v1",
	bpfMapSpeakers:        "first-speakers-v1",
	bpfMapOwnQuestions:    "own-questions-v1",
	bpfMapRatedSources:    "rated-sources-v1",
	bpfMapBannedAddresses: "banned-addresses-v1",
	bpfMapBannedNetworks:  "banned-networks-v1",
	bpfMapBanKinds:        "ban-kinds-v1",
}

// persistentPinsFor leaves out the large map of rates if nothing needs it.
func persistentPinsFor(rs *policy.Ruleset) []string {
	return slices.DeleteFunc(slices.Collect(maps.Values(persistentPins)), func(pin string) bool {
		return pin == persistentPins[bpfMapRatedSources] && !hasRates(rs)
	})
}

// openPersistent adds the persistent maps to t, making those that are missing.
func (p *Path) openPersistent(t *tables, rs *policy.Ruleset) error {
	if err := os.MkdirAll(p.pin(persistentDir), dirMode); err != nil {
		return err
	}
	// With only some of the bans, it would not be given the rest again.
	if !allPinned(p.pin(persistentDir), banPins()) {
		if err := p.forgetBans(); err != nil {
			return err
		}
	}
	needed := persistentPinsFor(rs)
	for name, pin := range persistentPins {
		if !slices.Contains(needed, pin) {
			t.spec.Maps[name].MaxEntries = 1
			t.make(name)
			continue
		}
		m, err := p.persistentMap(name)
		if m != nil {
			t.maps[name] = m
			t.spec.Maps[name].MaxEntries = m.MaxEntries()
		} else if err == nil {
			err = t.pinNew(name, filepath.Join(p.pin(persistentDir), pin))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// persistentMap returns nil and no error if the map is not pinned.
func (p *Path) persistentMap(name string) (*ebpf.Map, error) {
	path := filepath.Join(p.pin(persistentDir), persistentPins[name])
	_, err := os.Stat(path)
	var m *ebpf.Map
	if err == nil {
		m, err = ebpf.LoadPinnedMap(path, nil)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENOTDIR) {
		return nil, fmt.Errorf("open the map %s: %w", name, err)
	}
	return m, nil
}

func (p *Path) requirePersistent(name string) (*ebpf.Map, error) {
	m, err := p.persistentMap(name)
	if m == nil && err == nil {
		err = fmt.Errorf("the map %s is not pinned; `portguard restore` makes it again", name)
	}
	return m, err
}

// readPersistent returns all entries of a persistent map, and none if it is not pinned.
func readPersistent[K comparable, V any](p *Path, name string) (map[K]V, error) {
	m, err := p.persistentMap(name)
	if m == nil {
		return nil, err
	}
	defer m.Close()
	return entriesOf[K, V](m)
}

func entriesOf[K comparable, V any](m *ebpf.Map) (map[K]V, error) {
	entries := map[K]V{}
	for iterator := m.Iterate(); ; {
		var key K
		var value V
		if !iterator.Next(&key, &value) {
			// A map that the kernel changes faster than it is read gives a sample, which is all it holds.
			if err := iterator.Err(); err != nil && !errors.Is(err, ebpf.ErrIterationAborted) {
				return nil, fmt.Errorf("read the map %v: %w", m, err)
			}
			return entries, nil
		}
		entries[key] = value
	}
}

// AuditedSources implements layer.Layer. A source that is just leaving the newcomers may be missing.
func (p *Path) AuditedSources() ([]layer.AuditedSource, error) {
	regulars, regularsErr := readPersistent[bpfAuditedSourceKey, bpfAuditedSource](p, bpfMapAuditedSources)
	newcomers, newcomersErr := readPersistent[bpfAuditedSourceKey, bpfAuditedSource](p, bpfMapNewSources)
	boot := bootTime()
	sources := make([]layer.AuditedSource, 0, len(regulars)+len(newcomers))
	for _, entries := range []map[bpfAuditedSourceKey]bpfAuditedSource{regulars, newcomers} {
		for key, seen := range entries {
			sources = append(sources, layer.AuditedSource{
				Rule: policy.RuleID(key.Rule), Source: addrFrom(key.Source.Words, uint8(key.IpVersion)), Packets: seen.Packets,
				First: boot.Add(time.Duration(seen.FirstBootNs)), Last: boot.Add(time.Duration(seen.LastBootNs)),
			})
		}
	}
	return sources, errors.Join(regularsErr, newcomersErr)
}

// bootTime is the moment from which the program's time stamps count.
func bootTime() time.Time {
	var sinceBoot unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_BOOTTIME, &sinceBoot) // Every kernel with eBPF has this clock.
	return time.Now().Round(0).Add(-time.Duration(sinceBoot.Nano()))
}
