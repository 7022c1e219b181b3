package agent

import (
	"errors"
	"net/netip"
	"strings"
	"testing"
	"time"

	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const zonedText = "version: 1\nzones: {admins: {files: [" + zoneFile + "]}}\nrules: [{name: ssh, ports: [22], allow: [admins]}]\n"

// zonedFake has the daemon's file and another, which share a zone file.
func zonedFake(otherText string) *fake {
	f := &fake{loading: func(*policy.Ruleset) {}, files: map[string]string{daemonsFile: zonedText, otherFile: otherText, zoneFile: "10.0.0.1\n"}}
	f.now.Uptime = time.Second
	return f
}

func (f *fake) mustRead(t *testing.T, path string) *config.Request {
	t.Helper()
	request, err := f.request(path)
	if err != nil {
		t.Fatal(err)
	}
	return request
}

func (f *fake) mustApply(t *testing.T, r *reconciler, path string, options Options) (digest string) {
	t.Helper()
	if _, err := r.apply(f.mustRead(t, path), options); err != nil {
		t.Fatal(err)
	}
	return f.digest()
}

// startDaemon makes a first pass, on a file that is older than any command.
func (f *fake) startDaemon(t *testing.T) *reconciler {
	t.Helper()
	r := f.start(nil)
	r.becomeDaemon(config.Source{Path: daemonsFile})
	f.gather(r, &members.File{Request: f.mustRead(t, daemonsFile)})
	if err := r.pass(); err != nil {
		t.Fatal(err)
	}
	return r
}

func TestATrialEndsThoughTheHostCannotBeRead(t *testing.T) {
	f := zonedFake(zonedText + "mode: audit\n")
	daemon := f.startDaemon(t)
	good := f.digest()
	f.mustApply(t, daemon, otherFile, Options{ConfirmWithin: time.Second, target: daemonsFile})
	unreadable := errors.New("no answer")
	daemon.readHost = func() (*host.Snapshot, error) { return nil, unreadable }
	f.now.Uptime += time.Second
	if err := daemon.pass(); !errors.Is(err, unreadable) || daemon.onTrial() || f.digest() != good {
		t.Errorf("got %v; on trial: %t; undone: %t", err, daemon.onTrial(), f.digest() == good)
	}
}

func TestARebootUndoesTheZoneFilesOfATrial(t *testing.T) {
	f := zonedFake(zonedText + "fastPath: none\n")
	good := f.mustApply(t, f.start(nil), daemonsFile, Options{})
	f.files[zoneFile] = "10.9.9.9\n"
	f.mustApply(t, f.start(nil), otherFile, Options{ConfirmWithin: time.Hour})
	f.ruleset, f.now.Boot = nil, "next"
	if err := f.startDaemon(t).file.err; f.digest() != good || !isHeld(err) || !strings.Contains(err.Error(), zoneFile) {
		t.Errorf("got %v; undone: %t", err, f.digest() == good)
	}
}

func TestZoneFilesAreFollowedAfterAnEqualCopyWasApplied(t *testing.T) {
	f := zonedFake(zonedText)
	before := f.mustApply(t, f.start(nil), otherFile, Options{})
	f.files[zoneFile] += "10.0.0.2\n"
	if err := f.startDaemon(t).file.err; err != nil || f.digest() == before {
		t.Errorf("the new member is kept out: %v", err)
	}
}

func TestLaterSSHPeersDoNotProlongAHold(t *testing.T) {
	f := zonedFake("")
	daemon := f.startDaemon(t)
	f.files[zoneFile] = "10.0.0.2\n"
	f.gather(daemon, &members.File{Request: f.mustRead(t, daemonsFile), Renewed: true})
	for _, step := range []struct {
		peers []string
		held  bool
	}{
		{[]string{"10.0.0.1:1000"}, true},
		{[]string{"10.0.0.1:1001", "203.0.113.9:1000"}, true},
		{[]string{"203.0.113.9:1000"}, false},
	} {
		daemon.cuts = func(_, _ *policy.Ruleset, _ *host.Snapshot, _ string) (cuts []inventory.Cut, _ inventory.Notes, _ error) {
			for _, peer := range step.peers {
				var cut inventory.Cut
				cut.SSH, cut.Peer = true, netip.MustParseAddrPort(peer)
				cuts = append(cuts, cut)
			}
			return cuts, nil, nil
		}
		if err := daemon.pass(); err != nil || isHeld(daemon.file.err) != step.held {
			t.Fatalf("with %v: got %v and %v, want held %t", step.peers, err, daemon.file.err, step.held)
		}
	}
}
