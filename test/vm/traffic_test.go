//go:build vm

package vm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/test/vm/machine"
)

const guardedPort = 10255

// guardingPolicy gives the port to the guest's peer. UDP is there because only conntrack can judge it.
const guardingPolicy = `version: 1
zones:
  cluster: [10.0.0.0/24, "fd00::/64"]
rules:
  - {name: private, ports: [10255/tcp, 10255/udp], allow: [cluster]}
`

// route is one way to a port of the guest.
type route struct {
	network  string
	from, to netip.Addr
	port     uint16
}

func (r route) String() string { return fmt.Sprintf("%d/%s from %s", r.port, r.network, r.from) }

// source is a machine that sends to the guest.
type source struct{ v4, v6 netip.Addr }

func (s source) to(network string, ports ...uint16) (routes []route) {
	for _, port := range ports {
		routes = append(routes, route{network, s.v4, machine.Guest4, port}, route{network, s.v6, machine.Guest6, port})
	}
	return routes
}

var (
	member   = source{machine.Peer4, machine.Peer6}
	outsider = source{netip.MustParseAddr("203.0.113.9"), netip.MustParseAddr("2001:db8:bad::9")}

	memberRoutes   = append(member.to("tcp", guardedPort), member.to("udp", guardedPort)...)
	outsiderRoutes = append(outsider.to("tcp", guardedPort), outsider.to("udp", guardedPort)...)
)

// wire is the far end of a guest's network card, where both the member and the outsider send from.
type wire struct{ *lab.Namespace }

// newWire keeps the outsider's addresses on loopback, so that nothing uses them unless it asks to.
func newWire(t *testing.T) wire {
	w := wire{labtest.Namespace(t)}
	labtest.Check(t, w.Address("lo", outsider.v4.String(), outsider.v6.String()))
	return w
}

// pinNeighbours keeps the guest's hardware address, so that probes still go out while it reboots.
func (w wire) pinNeighbours(t *testing.T) {
	t.Helper()
	neighbours, err := w.Netlink.NeighList(0, netlink.FAMILY_ALL)
	labtest.Check(t, err)
	for _, n := range neighbours {
		if ip := n.IP.String(); ip == machine.Guest4.String() || ip == machine.Guest6.String() {
			n.State = netlink.NUD_PERMANENT
			labtest.Check(t, w.Netlink.NeighSet(&n))
		}
	}
}

func (w wire) open(r route, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return w.DialFrom(ctx, r.network, netip.AddrPortFrom(r.from, 0), netip.AddrPortFrom(r.to, r.port))
}

// probe sends a message along the route, and reports an error unless it comes back.
// answered is set if the guest replied at all: a refusal also shows that a packet got in.
func (w wire) probe(r route, timeout time.Duration) (answered bool, err error) {
	conn, err := w.open(r, timeout)
	if err == nil {
		defer conn.Close()
		answered = r.network == "tcp"
		err = lab.Exchange(conn, timeout)
	}
	return answered || err == nil || errors.Is(err, syscall.ECONNREFUSED), err
}

// reaches waits until a message has come back along each route.
func (w wire) reaches(t *testing.T, routes []route) {
	t.Helper()
	for _, r := range routes {
		labtest.Eventually(t, func() error {
			if _, err := w.probe(r, 5*time.Second); err != nil {
				return fmt.Errorf("%s: %w", r, err)
			}
			return nil
		})
	}
}

// dial opens a connection along a TCP route, and closes it again.
func (w wire) dial(r route) error {
	conn, err := w.open(r, 5*time.Second)
	if err != nil {
		return fmt.Errorf("%s: %w", r, err)
	}
	return conn.Close()
}

// connects is reaches for servers that do not echo.
func (w wire) connects(t *testing.T, routes []route) {
	t.Helper()
	for _, r := range routes {
		labtest.Eventually(t, func() error { return w.dial(r) })
	}
}

// isOpen checks that nothing guards the port.
func (w wire) isOpen(t *testing.T) {
	t.Helper()
	w.reaches(t, outsiderRoutes)
}

// isGuarded checks that the member gets in and the outsider does not.
func (w wire) isGuarded(t *testing.T) {
	t.Helper()
	w.staysGuarded(t, func() { time.Sleep(300 * time.Millisecond) })
}

// staysGuarded checks that, all through action, the outsider is never answered and the member always is.
func (w wire) staysGuarded(t *testing.T, action func()) {
	t.Helper()
	w.staysClosed(t, func() {
		defer repeat(t, "probes from the member were lost", memberRoutes, 200*time.Millisecond, func(r route) bool {
			_, err := w.probe(r, lab.Patience)
			return err != nil
		})()
		action()
	})
}

// staysClosed checks that the outsider is never answered during action, and that the member is afterwards.
func (w wire) staysClosed(t *testing.T, action func()) {
	t.Helper()
	w.keepsOut(t, outsiderRoutes, 20*time.Millisecond, func() {
		action()
		w.reaches(t, memberRoutes)
	})
}

// keepsOut checks that nothing is answered along the routes during action, with a probe of each at every interval.
func (w wire) keepsOut(t *testing.T, routes []route, interval time.Duration, action func()) {
	t.Helper()
	defer repeat(t, "probes from the outsider got in", routes, interval, func(r route) bool {
		answered, _ := w.probe(r, 2*time.Second)
		return answered
	})()
	action()
}

// repeat probes each route at every interval, without waiting for earlier probes. The function that
// it returns stops it, and fails the test with the complaint if any probe was bad.
func repeat(t *testing.T, complaint string, routes []route, interval time.Duration, isBad func(route) bool) func() {
	var (
		probes sync.WaitGroup
		mu     sync.Mutex
		bad    = map[string]int{}
		sent   int
	)
	stop := make(chan struct{})
	probes.Go(func() {
		for ticks := time.Tick(interval); ; {
			for _, r := range routes {
				sent++
				probes.Go(func() {
					if isBad(r) {
						mu.Lock()
						defer mu.Unlock()
						bad[r.String()]++
					}
				})
			}
			select {
			case <-stop:
				return
			case <-ticks:
			}
		}
	})
	return func() {
		t.Helper()
		close(stop)
		probes.Wait()
		if len(bad) > 0 {
			t.Errorf("of %d %s: %v", sent, complaint, bad)
		} else {
			t.Logf("0 of %d %s", sent, complaint)
		}
	}
}
