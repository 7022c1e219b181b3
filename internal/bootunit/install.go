package bootunit

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"portguard/internal/state"
)

// Node is a node as its pod sees it.
type Node struct {
	// Root holds the host's etc and run/systemd.
	Root string
	// StateDir is where the pod has Host.StateDir.
	StateDir string
	Host     Paths
}

// install puts this program and the units in place, and has systemd try them. It rewrites nothing that is right.
func (n Node) install(ctx context.Context) error {
	units, err := n.Host.units()
	if err != nil {
		return err
	}
	if mount := state.LateMount(n.StateDir); mount != "" {
		return fmt.Errorf("%s is mounted only after the network is up", n.Host.StateDir)
	}
	manager, err := n.connect(ctx)
	if err != nil {
		return err
	}
	defer manager.Close()
	if err := n.installFiles("/proc/self/exe", units); err != nil {
		return err
	}
	return manager.activate(ctx)
}

func (n Node) installFiles(program string, units map[string]string) error {
	source, err := os.Open(program)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := os.MkdirAll(folderIn(n.StateDir), 0o700); err != nil {
		return err
	}
	if err := writeIfChanged(programIn(n.StateDir), source, 0o700); err != nil {
		return err
	}
	for name, text := range units {
		if err := writeIfChanged(n.unitPath(name), bytes.NewReader([]byte(text)), 0o644); err != nil {
			return err
		}
	}
	for name, target := range links {
		if err := os.MkdirAll(filepath.Dir(n.unitPath(name)), 0o755); err != nil {
			return err
		}
		if err := os.Symlink(target, n.unitPath(name)); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}

func (n Node) unitPath(name string) string { return filepath.Join(n.Root, unitDir, name) }

// writeIfChanged replaces a file in one step, so that a power cut leaves the old one or the new.
func writeIfChanged(path string, content io.ReadSeeker, mode fs.FileMode) error {
	if old, err := os.Open(path); err == nil {
		defer old.Close()
		if sameContent(old, content) {
			return nil
		}
	}
	if _, err := content.Seek(0, io.SeekStart); err != nil {
		return err
	}
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := io.Copy(file, content); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// sameContent reads in pieces, since the binary is larger than all else that the daemon holds.
func sameContent(a, b io.Reader) bool {
	const piece = 64 << 10
	first, second := make([]byte, piece), make([]byte, piece)
	for {
		n, errA := io.ReadFull(a, first)
		m, errB := io.ReadFull(b, second)
		if !bytes.Equal(first[:n], second[:m]) {
			return false
		}
		if errA != nil || errB != nil {
			return errors.Is(errA, errB)
		}
	}
}

// Disarm removes the binary, without which the units do nothing. It needs only the state directory.
func (n Node) Disarm() error { return os.RemoveAll(folderIn(n.StateDir)) }

// Remove takes away all that the pod has installed.
func (n Node) Remove(ctx context.Context) error {
	errs := []error{n.Disarm()}
	remove := func(name string) {
		// A read-only host says so even of a file that it lacks.
		if _, err := os.Lstat(n.unitPath(name)); err == nil {
			errs = append(errs, os.Remove(n.unitPath(name)))
		}
	}
	for name := range links {
		remove(name)
	}
	for _, name := range unitNames {
		remove(name)
	}
	if manager, err := n.connect(ctx); err == nil {
		defer manager.Close()
		errs = append(errs, manager.forget(ctx))
	}
	return errors.Join(errs...)
}
