package fastpath

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"

	"portguard/internal/host"
	"portguard/internal/lab/labtest"
	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

var prefix = netip.MustParsePrefix

const otherPort = "rules: [{name: other, ports: [1], allow: []}]"

func (c *conversation) ban(network string, until time.Time) {
	c.t.Helper()
	labtest.Check(c.t, c.ChangeBans(layer.BanChange{Set: []policy.Ban{{Prefix: prefix(network), Until: until}}}))
}

func TestABanLastsUntilItsEndWhateverThePolicy(t *testing.T) {
	c := conversationUnder(t, otherPort, false)
	c.expect(true, policy.TCP, ack, "before any ban")
	if c.holdsBans() {
		t.Error("a new fast path holds bans")
	}
	until := time.Now().Add(time.Hour)
	c.ban("203.0.113.9/32", until)
	c.expect(false, policy.TCP, ack, "on an open connection")
	c.load(compile(t, "rules: [{name: open, ports: [10255], allow: [any]}, {name: other, ports: [1], allow: []}]"))
	c.expect(false, policy.TCP, syn, "under another policy")
	bans, err := c.Bans()
	if err != nil || len(bans) != 1 || bans[0].Prefix != prefix("203.0.113.9/32") || bans[0].Until.Sub(until).Abs() > time.Minute || !c.holdsBans() {
		t.Errorf("read back %v (%v)", bans, err)
	}

	c.ban("203.0.113.9/32", time.Now().Add(50*time.Millisecond))
	time.Sleep(60 * time.Millisecond)
	c.expect(true, policy.TCP, syn, "after its end")

	c.ban("203.0.113.8/31", time.Now().Add(-time.Second))
	c.ban("203.0.113.0/24", time.Now().Add(-time.Second))
	c.expect(true, policy.TCP, syn, "in networks whose bans have ended")
	c.ban("203.0.0.0/16", time.Time{})
	c.expect(false, policy.TCP, syn, "in a network around those")
	if bans, err := c.Bans(); err != nil || len(bans) != 1 || bans[0] != (policy.Ban{Prefix: prefix("203.0.0.0/16")}) {
		t.Errorf("read back %v (%v)", bans, err)
	}
	labtest.Check(t, c.ChangeBans(layer.BanChange{Lift: []netip.Prefix{prefix("203.0.0.0/16"), prefix("192.0.2.1/32")}}))
	c.expect(true, policy.TCP, syn, "lifted")

	c.ban("203.0.113.9/32", time.Time{})
	labtest.Check(t, c.ns.Do(c.Retire))
	c.ban("203.0.113.10/32", time.Time{})
	if bans, err := c.Bans(); err != nil || len(bans) > 0 || c.holdsBans() {
		t.Errorf("with no policy, read back %v (%v)", bans, err)
	}
}

func TestRepliesFromTheBannedPass(t *testing.T) {
	c := conversationUnder(t, otherPort, false)
	c.ban("203.0.113.9/32", time.Time{})
	c.expect(false, policy.TCP, ack, "unasked")
	labtest.Check(t, c.ChangeBans(layer.BanChange{Flows: []host.Flow{{Protocol: policy.TCP, Local: local, Peer: peer}}}))
	c.expect(true, policy.TCP, ack, "on an older connection")
	c.send(policy.UDP, peer, 0)
	c.expect(true, policy.UDP, 0, "an answer")
}

func TestWithOneMapOfBansLostNoneAreClaimed(t *testing.T) {
	skipUnderEmulation(t)
	c := conversationUnder(t, otherPort, false)
	c.ban("203.0.113.9/32", time.Time{})
	labtest.Check(t, os.Remove(filepath.Join(c.pin(persistentDir), persistentPins[bpfMapBannedAddresses])))
	if c.load(c.rules); c.holdsBans() {
		t.Error("it claims to hold its bans")
	}
	c.ban("203.0.113.9/32", time.Time{})
	c.expect(false, policy.TCP, syn, "banned again")
}

func TestEndedBansMakeRoom(t *testing.T) {
	skipUnderEmulation(t)
	c := conversationUnder(t, otherPort, false)
	ended := make([]policy.Ban, c.open(bpfMapBannedAddresses).MaxEntries())
	if len(ended) < policy.MaxBans {
		t.Fatalf("there is room for only %d bans", len(ended))
	}
	for i := range ended {
		ended[i] = policy.Ban{Prefix: netip.PrefixFrom(stranger(uint32(i)), 32), Until: time.Unix(1, 0)}
	}
	labtest.Check(t, c.ChangeBans(layer.BanChange{Set: ended}))
	c.ban("203.0.113.9/32", time.Time{})
	c.expect(false, policy.TCP, syn, "banned")
}
