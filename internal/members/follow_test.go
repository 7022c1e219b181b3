package members

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/policy/config"
)

func write(path, text string) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
}

// follow reads a file, or the one that it names after an "@".
func follow(t *testing.T, path string) follower {
	read := NewSignal()
	return follower{read: read, Follower: Follow(t.Context(), read, slog.Default(), time.Minute, func(read config.ReadFunc) (string, error) {
		text, err := read(path)
		if other, ok := strings.CutPrefix(string(text), "@"); ok {
			text, err = read(other)
		}
		return string(text), err
	})}
}

type follower struct {
	*Follower[string]
	read Signal
}

func next(t *testing.T, f follower) *Reading[string] {
	t.Helper()
	select {
	case <-f.read:
	case <-time.After(lab.Patience):
		t.Fatal("no reading")
	}
	return f.Latest()
}

// await allows errors on the way, but no other text.
func await(t *testing.T, f follower, want string) *Reading[string] {
	t.Helper()
	reading := next(t, f)
	for reading.Err != nil {
		reading = next(t, f)
	}
	if reading.Value != want {
		t.Fatalf("want %q, got %q", want, reading.Value)
	}
	return reading
}

// replacements holds the ways to make DIR/etc/config hold a new text. Each also works the first time.
var replacements = map[string]func(dir, text string) error{
	"in place": func(dir, text string) error { return write(dir+"/etc/config", text) },
	"renamed over": func(dir, text string) error {
		return errors.Join(write(dir+"/etc/new", text), os.Rename(dir+"/etc/new", dir+"/etc/config"))
	},
	"ConfigMap": func(dir, text string) error {
		old, _ := os.Readlink(dir + "/etc/..data")
		err := errors.Join(write(dir+"/etc/.."+text+"/config", text), os.Symlink(".."+text, dir+"/etc/..tmp"), os.Rename(dir+"/etc/..tmp", dir+"/etc/..data"))
		if old == "" {
			return errors.Join(err, os.Symlink("..data/config", dir+"/etc/config"))
		}
		return errors.Join(err, os.RemoveAll(dir+"/etc/"+old))
	},
	"directory replaced": func(dir, text string) error {
		_ = os.Rename(dir+"/etc", dir+"/before-"+text)
		return errors.Join(write(dir+"/new/config", text), os.Rename(dir+"/new", dir+"/etc"))
	},
	"behind a link": func(dir, text string) error {
		_ = os.Mkdir(dir+"/etc", 0o755)
		_ = os.Symlink(dir+"/far/away", dir+"/etc/config")
		return write(dir+"/far/away", text)
	},
}

func TestEveryWayOfReplacingAFileIsFollowed(t *testing.T) {
	for name, replace := range replacements {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			dir := t.TempDir()
			f := follow(t, dir+"/etc/config")
			last := next(t, f)
			if !errors.Is(last.Err, fs.ErrNotExist) {
				t.Fatalf("got %+v", last)
			}
			for _, text := range []string{"one", "two", "six"} {
				if labtest.Check(t, replace(dir, text)); !last.Stale() {
					t.Error("the change does not show in the stamps")
				}
				last = await(t, f, text)
			}
		})
	}
}

// The follower's timer would hide a watch that is missing.
func TestEveryWayOfReplacingAFileWakesTheWatcher(t *testing.T) {
	for name, replace := range replacements {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for _, text := range []string{"one", "two"} {
				n := newWatcher(t.Context(), slog.Default(), time.Minute)
				n.watch(stamps{dir + "/etc/config": {}})
				labtest.Check(t, replace(dir, text))
				select {
				case <-n.wake:
				case <-time.After(lab.Patience):
					t.Errorf("no wake-up for %q", text)
				}
			}
		})
	}
}

func TestTheFilesThatAFileNamesAreFollowed(t *testing.T) {
	t.Parallel()
	main, other := t.TempDir()+"/main", t.TempDir()+"/other"
	labtest.Check(t, write(main, "@"+other), write(other, "one"))
	f := follow(t, main)
	await(t, f, "one")
	labtest.Check(t, write(other, "two"))
	await(t, f, "two")
	if asked := f.Reload(); await(t, f, "two").Reloads != asked {
		t.Error("the reading does not answer the reload")
	}
}

func TestAFileIsNotReadWhileAWriterHasItOpen(t *testing.T) {
	t.Parallel()
	file, err := os.Create(t.TempDir() + "/config")
	labtest.Check(t, err)
	_, err = file.WriteString("first half")
	labtest.Check(t, err)
	f := follow(t, file.Name())
	if result := next(t, f); !errors.Is(result.Err, ErrBeingWritten) {
		t.Fatalf("got %+v", result)
	}
	labtest.Check(t, file.Close())
	await(t, f, "first half")
}

func TestWithoutLeasesAWriterIsKnownByItsEvents(t *testing.T) {
	dir := t.TempDir()
	file := labtest.Keep(t, func() (*os.File, error) { return os.Create(dir + "/config") })
	w := newWatcher(t.Context(), slog.Default(), time.Minute)
	w.watch(stamps{file.Name(): {}})
	awaitWriter := func(want bool) {
		t.Helper()
		labtest.Eventually(t, func() error {
			if w.writtenLately(file.Name()) != want {
				return errors.New("the watcher is wrong about the writer")
			}
			return nil
		})
	}
	_, err := file.WriteString("half")
	labtest.Check(t, err)
	awaitWriter(true)
	labtest.Check(t, write(dir+"/new", "whole"), os.Rename(dir+"/new", file.Name()))
	awaitWriter(false)
}
