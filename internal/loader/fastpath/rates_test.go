package fastpath

import (
	"net/netip"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/policy"
)

const threeAnHour = "rules: [{name: rated, ports: [10255, 10255/udp], allow: [any], rate: 3/hour}]"

// passed sends ten packets, and counts those that pass.
func (c *conversation) passed(protocol policy.Protocol, source string, detail byte) (count int) {
	from, to := netip.AddrPortFrom(netip.MustParseAddr(source), peer.Port()), local
	if from.Addr().Is6() {
		to = netip.MustParseAddrPort("[2001:db8::5]:10255")
	}
	for range 10 {
		dropped, err := c.run(policy.TC, frameOf(protocol, from, to, detail))
		if labtest.Check(c.t, err); !dropped {
			count++
			_, err = c.run(egress, frameOf(protocol, to, from, syn|ack))
			labtest.Check(c.t, err)
		}
	}
	return count
}

func TestARateIsForEachSourcesNewConnectionsAndDatagrams(t *testing.T) {
	c := conversationUnder(t, threeAnHour, false)
	for _, step := range []struct {
		protocol policy.Protocol
		source   string
		detail   byte
		want     int
	}{
		{policy.TCP, "203.0.113.1", syn, 3}, {policy.TCP, "203.0.113.1", ack, 10}, {policy.UDP, "203.0.113.2", 0, 3},
		{policy.TCP, "2001:db8:1::1", syn, 3}, {policy.TCP, "2001:db8:1::2", syn, 0}, {policy.TCP, "2001:db8:1:1::1", syn, 3},
	} {
		if got := c.passed(step.protocol, step.source, step.detail); got != step.want {
			t.Errorf("%+v: %d passed", step, got)
		}
	}
	if counts, err := c.Counts(); err != nil || counts[policy.IDOf("rated")].Dropped != 38 {
		t.Errorf("counted %v (%v)", counts, err)
	}
	c.send(policy.UDP, peer, 0)
	if got := c.passed(policy.UDP, peer.Addr().String(), 0); got != 10 {
		t.Errorf("%d answers passed", got)
	}

	c.load(compile(t, threeAnHour+"\nblock: [192.0.2.1]"))
	if got := c.passed(policy.TCP, "203.0.113.1", syn); got != 0 {
		t.Errorf("%d passed after a reload", got)
	}
}

func TestABucketFillsAgain(t *testing.T) {
	skipUnderEmulation(t)
	c := conversationUnder(t, threeAnHour, false)
	c.passed(policy.TCP, "203.0.113.1", syn)
	buckets := c.open(bpfMapRatedSources)
	held, err := entriesOf[bpfRatedSource, uint64](buckets)
	for source, fullAt := range held {
		labtest.Check(t, buckets.Put(source, fullAt-source.IntervalNs))
	}
	if got := c.passed(policy.TCP, "203.0.113.1", syn); err != nil || got != 1 {
		t.Errorf("%d passed after a third of an hour (%v)", got, err)
	}
}

func TestAFullTableOfRatesRefusesNoNewcomer(t *testing.T) {
	skipUnderEmulation(t)
	c := conversationUnder(t, threeAnHour, false)
	c.flood(bpfMapRatedSources, policy.TC, func(from netip.AddrPort) []byte { return frameOf(policy.TCP, from, local, syn) })
	if got, size := c.passed(policy.TCP, "203.0.113.1", syn), c.open(bpfMapRatedSources).MaxEntries(); got != 3 || size != policy.MaxRatedSources {
		t.Errorf("%d passed, with room for %d sources", got, size)
	}
}
