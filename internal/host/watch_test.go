package host_test

import (
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"portguard/internal/host"
	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
)

// watched returns a namespace with a link that does nothing by itself, and its wake-ups.
func watched(t *testing.T) (*lab.Namespace, <-chan struct{}) {
	t.Helper()
	ns := labtest.Namespace(t)
	labtest.Check(t, ns.Sysctl("net.ipv6.conf.default.addr_gen_mode=1"))
	labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tap("tap0", "10.0.0.5/24") })
	return ns, in(t, ns, func() (<-chan struct{}, error) { return host.Watch(t.Context()) })
}

func wakes(changed <-chan struct{}, within time.Duration) bool {
	select {
	case _, open := <-changed:
		return open
	case <-time.After(within):
		return false
	}
}

func settle(changed <-chan struct{}, quiet time.Duration) {
	for wakes(changed, quiet) {
		continue
	}
}

func TestWatchWakesForWhatTheGuardFollows(t *testing.T) {
	ns, changed := watched(t)
	clsact := &netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{
		LinkIndex: indexOf(t, ns, "tap0"), Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT,
	}}
	for _, step := range []struct {
		name   string
		change func() error
	}{
		{"a link", func() error { return ns.Netlink.LinkAdd(&netlink.Bridge{LinkAttrs: lab.Named("br0")}) }},
		{"an IPv4 address", func() error { return ns.Address("br0", "10.1.0.5/24") }},
		{"an IPv6 address", func() error { return ns.Address("tap0", "fd00::5/64") }},
		{"an IPv4 local route", func() error { return ns.LocalRoute("198.51.100.0/24") }},
		{"an IPv6 local route", func() error { return ns.LocalRoute("2001:db8::/48") }},
		{"a new qdisc", func() error { return ns.Netlink.QdiscAdd(clsact) }},
		{"a deleted qdisc", func() error { return ns.Netlink.QdiscDel(clsact) }},
	} {
		settle(changed, 100*time.Millisecond)
		labtest.Check(t, step.change())
		if !wakes(changed, lab.Patience) {
			t.Errorf("no wake-up for %s", step.name)
		}
	}
}

func TestWatchSleepsThroughRoutesAndNeighbours(t *testing.T) {
	ns, changed := watched(t)
	settle(changed, 1500*time.Millisecond) // The kernel reports a new link's carrier up to a second late.
	labtest.Check(t, ns.Route("tap0", "", "10.244.0.0/16", "fd00:244::/48"), ns.Netlink.NeighAdd(&netlink.Neigh{
		LinkIndex: indexOf(t, ns, "tap0"), State: netlink.NUD_PERMANENT, IP: net.IPv4(10, 0, 0, 6), HardwareAddr: net.HardwareAddr{2, 0, 0, 0, 0, 6},
	}))
	if wakes(changed, 300*time.Millisecond) {
		t.Error("woken")
	}
}

func TestWatchFollowsRoutesBesideAPublicInterface(t *testing.T) {
	t.Parallel()
	ns, changed := watched(t)
	labtest.Keep(t, func() (*lab.Tap, error) { return ns.Tap("wan", "198.51.100.5/24") })
	for _, change := range []string{"ip route add 10.9.0.0/16 dev tap0", "ip rule add from 198.51.100.5 table 7"} {
		settle(changed, 1500*time.Millisecond)
		run(t, ns, change)
		if !wakes(changed, lab.Patience) {
			t.Errorf("no wake-up for %s", change)
		}
	}

	settle(changed, 1500*time.Millisecond)
	started, wakeUps := time.Now(), 0
	for i := range 2000 {
		labtest.Check(t, ns.Route("tap0", "", fmt.Sprintf("10.244.%d.%d/32", i>>8, i&0xff)))
		if wakes(changed, 0) {
			wakeUps++
		}
	}
	if most := int(time.Since(started)/time.Second) + 1; wakeUps > most {
		t.Errorf("a storm of routes made %d wake-ups, want at most %d", wakeUps, most)
	}
}

func TestWatchClosesItsChannelWhenItEnds(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	changed := in(t, labtest.Namespace(t), func() (<-chan struct{}, error) { return host.Watch(ctx) })
	cancel()
	for open := true; open; {
		select {
		case _, open = <-changed:
		case <-time.After(lab.Patience):
			t.Fatal("the channel is still open")
		}
	}
}

func TestWatchSurvivesOverflow(t *testing.T) {
	ns, changed := watched(t)
	for i := range 400 {
		labtest.Check(t, ns.Address("tap0", fmt.Sprintf("10.1.%d.%d/32", i/250, i%250+1)))
	}
	// One system call that sends more messages than a socket holds.
	labtest.Check(t, ns.Delete("tap0"))
	settle(changed, 300*time.Millisecond)
	labtest.Check(t, ns.LocalRoute("198.51.100.0/24"))
	if !wakes(changed, lab.Patience) {
		t.Error("no wake-up after the storm")
	}
}
