package filewatch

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
)

func write(path, text string) error {
	return errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644))
}

// follow reads a file, or the one that it names after an "@".
func follow(t *testing.T, path string) *Follower[string] {
	return Follow(t.Context(), slog.Default(), os.ReadFile, func(read ReadFunc) (string, error) {
		text, err := read(path)
		if other, ok := strings.CutPrefix(string(text), "@"); ok {
			text, err = read(other)
		}
		return string(text), err
	})
}

func next(t *testing.T, f *Follower[string]) Result[string] {
	t.Helper()
	select {
	case result := <-f.Results():
		return result
	case <-time.After(lab.Patience):
		t.Fatal("no result")
		return Result[string]{}
	}
}

// await allows errors on the way, but no other text.
func await(t *testing.T, f *Follower[string], want string) Result[string] {
	t.Helper()
	result := next(t, f)
	for result.Err != nil {
		result = next(t, f)
	}
	if result.Value != want {
		t.Fatalf("want %q, got %q", want, result.Value)
	}
	return result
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
	"folder replaced": func(dir, text string) error {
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
				if labtest.Check(t, replace(dir, text)); !last.Stamps.Stale() {
					t.Error("the change does not show in the stamps")
				}
				last = await(t, f, text)
			}
		})
	}
}

// The follower's timer would hide a watch that is missing.
func TestEveryWayOfReplacingAFileWakesTheNotifier(t *testing.T) {
	for name, replace := range replacements {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			for _, text := range []string{"one", "two"} {
				n, err := newNotifier()
				labtest.Check(t, err)
				n.watch(Stamps{dir + "/etc/config": {}})
				labtest.Check(t, replace(dir, text))
				select {
				case <-n.wake:
				case <-time.After(lab.Patience):
					t.Errorf("no wake-up for %q", text)
				}
				n.close()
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
	if f.Reload(); !await(t, f, "two").Requested {
		t.Error("the result is not marked as requested")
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
	file, err := os.Create(t.TempDir() + "/config")
	labtest.Check(t, err)
	n, err := newNotifier()
	labtest.Check(t, err)
	defer n.close()
	n.watch(Stamps{file.Name(): {}})
	awaitOpen := func(want bool) {
		t.Helper()
		labtest.Eventually(t, func() error {
			if n.awaitsClose(file.Name()) != want {
				return errors.New("the notifier is wrong about the writer")
			}
			return nil
		})
	}
	_, err = file.WriteString("half")
	labtest.Check(t, err)
	awaitOpen(true)
	labtest.Check(t, file.Close())
	awaitOpen(false)
}
