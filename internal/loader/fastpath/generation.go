package fastpath

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"

	"portguard/internal/policy"
)

// layoutVersion numbers what a generation's directory holds. A generation of another layout is never
// read beyond its label: it is replaced.
const layoutVersion = 3

const labelNote = "label"

var programNames = map[policy.FastPath]string{policy.TC: bpfProgPortguardTc, policy.XDP: bpfProgPortguardXdp, egress: bpfProgPortguardOut}

// changingMaps names the maps of a generation that are pinned, because they change while it runs.
var changingMaps = []string{
	bpfMapDestinations, bpfMapInterfaces, bpfMapOwnAddresses, bpfMapEthernetDevices, bpfMapForgedSources, bpfMapHostFacts,
}

// label describes a generation. Later layouts change the meaning of no field.
type label struct {
	Layout      int    `json:"layout"`
	Object      string `json:"object"`
	Ruleset     string `json:"ruleset"`
	HasFallback bool   `json:"hasFallback"`
	// Programs holds the ID of the program for each hook.
	Programs map[policy.FastPath]ebpf.ProgramID `json:"programs"`
	// NoXDP says why the kernel refused the XDP program.
	NoXDP string `json:"noXdp,omitempty"`
}

// generation is one Ruleset, loaded and pinned. Only its maps of the host ever change.
type generation struct {
	label
	dir string
}

// readGeneration returns one with an empty label if dir holds none.
func readGeneration(dir string) *generation {
	g := &generation{dir: dir}
	if json.Unmarshal([]byte(readNote(filepath.Join(dir, labelNote))), &g.label) != nil {
		g.label = label{}
	}
	return g
}

// isOwn reports whether this binary could have made the generation, and all its pins are there.
func (g *generation) isOwn() bool {
	if g.Layout != layoutVersion || g.Object != objectDigest() {
		return false
	}
	pins := slices.Clone(changingMaps)
	for hook := range g.Programs {
		pins = append(pins, programNames[hook])
	}
	return allPinned(g.dir, pins)
}

func allPinned(dir string, names []string) bool {
	for _, name := range names {
		if unix.Access(filepath.Join(dir, name), unix.F_OK) != nil {
			return false
		}
	}
	return true
}

func (g *generation) openMap(name string) (*ebpf.Map, error) {
	m, err := ebpf.LoadPinnedMap(filepath.Join(g.dir, name), nil)
	if err != nil {
		return nil, fmt.Errorf("open the map %s: %w", name, err)
	}
	return m, nil
}

func (g *generation) refusalPath(hook policy.FastPath, ifindex int) string {
	return filepath.Join(g.dir, fmt.Sprintf("%s-refused-by-%d", hook, ifindex))
}

// refusal says why an interface refused this generation's program, or returns "".
func (g *generation) refusal(hook policy.FastPath, ifindex int) string {
	if hook == policy.XDP && g.NoXDP != "" {
		return g.NoXDP
	}
	return readNote(g.refusalPath(hook, ifindex))
}

// build loads a Ruleset into the next generation, attached to nothing.
func (p *Path) build(rs *policy.Ruleset, hasFallback bool) (*generation, error) {
	g := &generation{dir: p.pin(nextDir), label: label{
		Layout: layoutVersion, Object: objectDigest(), Ruleset: rs.Digest(), HasFallback: hasFallback,
		Programs: map[policy.FastPath]ebpf.ProgramID{},
	}}
	if err := errors.Join(os.RemoveAll(g.dir), os.MkdirAll(g.dir, dirMode)); err != nil {
		return nil, fmt.Errorf("make a directory for the pins: %w", err)
	}
	spec, err := newSpec()
	if err != nil {
		return nil, err
	}
	t := &tables{spec: spec, maps: map[string]*ebpf.Map{}}
	defer t.close()
	if err := p.openPersistent(t, rs); err != nil {
		return nil, err
	}
	for _, name := range changingMaps {
		if err := t.pinNew(name, filepath.Join(g.dir, name)); err != nil {
			return nil, err
		}
	}
	counters, err := assignCounters(t.maps[bpfMapCounts], rs)
	if err != nil {
		return nil, err
	}
	settings := settingsOf(rs)
	settings.JiffiesPerSecond, settings.HasFallback = jiffiesPerSecond(), hasFallback
	settings.HasIpsec = features.HaveProgramHelper(ebpf.SchedCLS, asm.FnSkbGetXfrmState) == nil
	t.fillRules(rs, counters)
	if t.fillIPSets(rs.IPSets, &settings); t.err != nil {
		return nil, t.err
	}
	if err := g.loadPrograms(t, settings, rs.FastPath); err != nil {
		return nil, err
	}
	return g, g.writeLabel()
}

func (g *generation) writeLabel() error {
	text, err := json.Marshal(g.label)
	if err != nil {
		return err
	}
	return writeNote(filepath.Join(g.dir, labelNote), text)
}

// loadPrograms always loads the tc programs: they serve the interfaces that refuse XDP.
func (g *generation) loadPrograms(t *tables, settings bpfSettings, wanted policy.FastPath) error {
	load := func(hook policy.FastPath) error {
		program, err := loadProgram(t, programNames[hook], settings)
		if err != nil {
			return err
		}
		defer program.Close()
		if g.Programs[hook], err = programID(program); err != nil {
			return err
		}
		return program.Pin(filepath.Join(g.dir, programNames[hook]))
	}

	err := load(policy.TC)
	if err == nil {
		err = load(egress)
	}
	if isRefusal(err) {
		return unavailable("the kernel refused the program; use Linux 6.1 or later with CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN, "+
			"or set fastPath to none (%w)", err)
	}
	if err == nil && wanted == policy.XDP {
		if err = load(policy.XDP); isRefusal(err) {
			g.NoXDP, err = "the kernel refused the XDP program: "+err.Error(), nil
		}
	}
	return err
}

// isRefusal tells the kernel's firm no from a shortage that may pass.
func isRefusal(err error) bool {
	for _, refusal := range []error{unix.EPERM, unix.EACCES, unix.EINVAL, unix.E2BIG, unix.EOPNOTSUPP, ebpf.ErrNotSupported} {
		if errors.Is(err, refusal) {
			return true
		}
	}
	return false
}

// publish makes the generation the current one. What it displaces is left for the caller to clear.
func (g *generation) publish(current string) error {
	if g.dir == current || unix.Renameat2(unix.AT_FDCWD, g.dir, unix.AT_FDCWD, current, unix.RENAME_EXCHANGE) == nil {
		return nil
	}
	// There is nothing to exchange with, or the kernel cannot.
	if err := os.RemoveAll(current); err != nil {
		return err
	}
	return os.Rename(g.dir, current)
}
