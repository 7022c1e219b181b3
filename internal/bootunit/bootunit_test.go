package bootunit

import (
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"portguard/deploy/systemd"
	"portguard/internal/lab/labtest"
	"portguard/internal/state"
)

const day = 24 * time.Hour

func newNode(t *testing.T) Node {
	n := Node{Root: t.TempDir(), Host: Paths{"/var/lib/portguard", "/sys/fs/bpf"}}
	n.StateDir = filepath.Join(n.Root, n.Host.StateDir)
	labtest.Check(t, os.MkdirAll(n.StateDir, 0o700), os.MkdirAll(n.unitPath("sysinit.target.wants"), 0o755))
	return n
}

func (n Node) installProgram(t *testing.T, text string) {
	program := filepath.Join(t.TempDir(), "program")
	units, err := n.Host.units()
	labtest.Check(t, err, os.WriteFile(program, []byte(text), 0o600))
	labtest.Check(t, n.installFiles(program, units))
}

func filesUnder(t *testing.T, root string) (files []string) {
	labtest.Check(t, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files = append(files, path)
		}
		return err
	}))
	return files
}

func TestOnlyUptimeWithNoPodCounts(t *testing.T) {
	n := newNode(t)
	n.installProgram(t, "")
	labtest.Check(t, absence{Until: state.Instant{Boot: "a", Uptime: 300 * day}}.write(n.StateDir))
	for _, step := range []struct {
		now       state.Instant
		abandoned bool
	}{
		{state.Instant{Boot: "a", Uptime: 303 * day}, false},
		{state.Instant{Boot: "b", Uptime: time.Second}, false},
		{state.Instant{Boot: "b", Uptime: 3 * day}, false},
		{state.Instant{Boot: "c", Uptime: day - time.Hour}, false},
		{state.Instant{Boot: "c", Uptime: day}, true},
		{state.Instant{Boot: "d", Uptime: time.Second}, true},
	} {
		labtest.Check(t, Count(n.StateDir, step.now))
		if Abandoned(n.StateDir) != step.abandoned {
			t.Fatalf("at %v the absence is %v", step.now, readAbsence(n.StateDir))
		}
	}
	labtest.Check(t, os.WriteFile(absencePath(n.StateDir), []byte(`{"length": 999999999999999999, "until": 1}`), 0o600))
	labtest.Check(t, Count(n.StateDir, state.Instant{Boot: "d", Uptime: 300 * day}))
	if Abandoned(n.StateDir) {
		t.Error("a damaged record opens the ports")
	}
}

func TestABootAtWhichTheUnitDidNotRunIsNoticed(t *testing.T) {
	n := newNode(t)
	n.installProgram(t, "")
	now := state.Instant{Boot: "b"}
	labtest.Check(t, missedBoot(n.StateDir, now), absence{Until: state.Instant{Boot: "a"}}.write(n.StateDir))
	if missedBoot(n.StateDir, now) == nil {
		t.Error("it is not noticed")
	}
	labtest.Check(t, Count(n.StateDir, now), missedBoot(n.StateDir, now))
}

func TestRemoveLeavesThePackageAlone(t *testing.T) {
	n := newNode(t)
	labtest.Check(t,
		os.Symlink("/usr/lib/systemd/system/portguard-restore.service", n.unitPath("sysinit.target.wants/portguard-restore.service")),
		os.WriteFile(filepath.Join(n.StateDir, "policy.json"), nil, 0o600))
	before := filesUnder(t, n.Root)
	n.installProgram(t, "binary")
	if !(&Keeper{Node: n}).present() {
		t.Fatalf("only these are installed: %q", filesUnder(t, n.Root))
	}
	labtest.Check(t, n.Remove(t.Context()), n.Remove(t.Context()))
	if diff := cmp.Diff(before, filesUnder(t, n.Root)); diff != "" {
		t.Error(diff)
	}
}

func TestTheBinaryIsReplacedOnlyIfItDiffers(t *testing.T) {
	n := newNode(t)
	long := strings.Repeat("x", 128<<10)
	var last fs.FileInfo
	for i, text := range []string{long, long, long + "y", long + "z", long} {
		n.installProgram(t, text)
		info, statErr := os.Stat(programIn(n.StateDir))
		got, err := os.ReadFile(programIn(n.StateDir))
		labtest.Check(t, statErr, err)
		if string(got) != text || os.SameFile(info, last) != (i == 1) {
			t.Errorf("install %d left %d bytes; the same file: %t", i, len(got), os.SameFile(info, last))
		}
		last = info
	}
}

func TestPathsStayPaths(t *testing.T) {
	units, err := Paths{"/mnt/a b/100%h/{bpffs}/", "/run/bpf"}.units()
	labtest.Check(t, err)
	for _, want := range []string{
		systemd.RestoreUnit,
		"\nConditionPathExists=/mnt/a b/100%%h/{bpffs}/boot/portguard\n",
		"\n" + `ReadWritePaths="/mnt/a b/100%%h/{bpffs}" "/run/bpf"` + "\n",
		"\n" + `ExecStart="/mnt/a b/100%%h/{bpffs}/boot/portguard" boot-unit restore --state-dir "/mnt/a b/100%%h/{bpffs}" --bpffs "/run/bpf"` + "\n",
	} {
		if !strings.Contains(units[restoreService], want) {
			t.Errorf("no %q in:\n%s", want, units[restoreService])
		}
	}
	for _, path := range []string{"/a\nExecStart=/bin/true", `/a"b`, `/a\`, "/$HOME", "relative"} {
		if _, err := (Paths{path, "/sys/fs/bpf"}).units(); err == nil {
			t.Errorf("%q is accepted", path)
		}
	}
}

func TestAHostWithNoSystemdGetsAGapAndNoFile(t *testing.T) {
	keeper := &Keeper{Node: newNode(t)}
	go keeper.Run(t.Context(), slog.New(slog.DiscardHandler))
	labtest.Eventually(t, func() error {
		if len(keeper.Gaps()) == 0 {
			return fs.ErrNotExist
		}
		return nil
	})
	if gap := keeper.Gaps()[0]; gap.Name != "boot-unit" || !strings.Contains(gap.Detail, "no systemd") {
		t.Errorf("the gap is %+v", gap)
	}
	if files := filesUnder(t, keeper.Root); len(files) > 0 {
		t.Errorf("it wrote %q", files)
	}
}
