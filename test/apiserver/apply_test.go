//go:build apiserver

package apiserver

import "testing"

func TestApplyListsTheClusterOnceAndSavesIt(t *testing.T) {
	m := newMachine(t)
	m.join()
	succeed := func(args ...string) {
		t.Helper()
		if output, err := m.portguard(args...); err != nil {
			t.Fatal(args, err, output)
		}
	}
	guards := func() {
		t.Helper()
		succeed("status")
		m.drops(m.Outsider, kubeletPort)
		m.admits(m.Member, kubeletPort)
	}
	succeed("apply")
	guards()

	// A reboot empties the kernel and keeps the state folder.
	succeed("remove", "--state-dir", t.TempDir())
	m.admits(m.Outsider, kubeletPort)
	succeed("restore")
	guards()
}
