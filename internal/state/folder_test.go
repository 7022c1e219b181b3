package state

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

func folderIn(t *testing.T, ns *lab.Namespace, open func(string) (*Store, error), root string) string {
	t.Helper()
	store, err := lab.Get(ns, func() (*Store, error) { return open(root) })
	labtest.Check(t, err)
	return store.Dir
}

func TestNamespacesThatShareAFolderDoNotCollide(t *testing.T) {
	root, first, second := t.TempDir(), labtest.Namespace(t), labtest.Namespace(t)
	if got := folderIn(t, first, Claim, root); got != root {
		t.Fatalf("the first namespace got %s", got)
	}
	subfolder := folderIn(t, second, Claim, root)
	if subfolder == root || folderIn(t, second, Find, root) != subfolder || folderIn(t, first, Find, root) != root {
		t.Fatalf("the second namespace got %s", subfolder)
	}

	labtest.Check(t, first.Close())
	heir := labtest.Namespace(t)
	labtest.Eventually(t, func() error {
		if folderIn(t, heir, Find, root) != root {
			return errors.New("a fresh namespace does not inherit the folder")
		}
		return nil
	})
	if folderIn(t, second, Claim, root) != subfolder || folderIn(t, heir, Claim, root) != root || folderIn(t, labtest.Namespace(t), Find, root) == root {
		t.Error("the folder does not belong to the heir alone")
	}
}

func TestNothingPassesBetweenTheHostAndAnotherNamespace(t *testing.T) {
	const gone tenant = "00.1.net-1"
	root := t.TempDir()
	if folderOf(root, gone, true) != root || folderOf(root, hostTenant, true) != filepath.Join(root, subfolders, "host") {
		t.Error("the host would restore another namespace's policy")
	}
	root = t.TempDir()
	if folderOf(root, hostTenant, true) != root || folderIn(t, labtest.Namespace(t), Claim, root) == root {
		t.Error("a namespace took the host's folder")
	}
	if got := folderIn(t, labtest.Namespace(t), Find, DefaultRoot); !strings.HasPrefix(got, DefaultRoot+"/"+subfolders+"/") {
		t.Errorf("in the default folder a namespace got %s", got)
	}
}

func TestSubfoldersOfEarlierBootsArePruned(t *testing.T) {
	root := t.TempDir()
	folderOf(root, hostTenant, true)
	old := filepath.Join(root, subfolders, "00.1.net-1")
	labtest.Check(t, os.MkdirAll(old, 0o700))
	if current := folderIn(t, labtest.Namespace(t), Claim, root); exists(old) || !exists(current) {
		t.Error("the wrong subfolders are left")
	}
}
