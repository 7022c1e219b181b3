//go:build cluster

package cluster

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"portguard/internal/lab"
	"portguard/test/vm/machine"
)

// The kubelet's read-only port, which gives anyone every pod's specification.
var (
	kubelet4 = netip.AddrPortFrom(machine.Guest4, 10255)
	kubelet6 = netip.AddrPortFrom(machine.Guest6, 10255)
)

var etcdPorts = overBoth(controlID, 2379, 2380)

// silence is how long a connection must go unanswered to count as dropped.
const silence = 2 * time.Second

func nodePort(port uint16) netip.AddrPort { return netip.AddrPortFrom(machine.Guest4, port) }

// get returns the body of a 200 answer.
func get(from *lab.Namespace, to netip.AddrPort, path string) (string, error) {
	response, err := from.HTTPClient().Get("http://" + to.String() + path)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s%s answered %s", to, path, response.Status)
	}
	return string(body), err
}

func readsPods(from *lab.Namespace, to netip.AddrPort) error {
	return contains(get(from, to, "/pods"))(`"kind":"PodList"`, `"name":"web"`)
}

func readsPodsOverBoth(from *lab.Namespace) error {
	return errors.Join(readsPods(from, kubelet4), readsPods(from, kubelet6))
}

func connect(from *lab.Namespace, to netip.AddrPort, timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	conn, err := from.DialContext(ctx, "tcp", to.String())
	if err == nil {
		conn.Close()
	}
	return err
}

// dropped returns nil if a connection gets no answer at all. A refusal is an answer.
func dropped(from *lab.Namespace, to netip.AddrPort) error {
	err := connect(from, to, silence)
	if failure, ok := errors.AsType[net.Error](err); ok && failure.Timeout() {
		return nil
	}
	return errors.Join(fmt.Errorf("%s answered", to), err)
}

// each runs a probe against all targets at once.
func each(targets []netip.AddrPort, probe func(netip.AddrPort) error) error {
	errs := make([]error, len(targets))
	var probes sync.WaitGroup
	for i, target := range targets {
		probes.Go(func() { errs[i] = probe(target) })
	}
	probes.Wait()
	return errors.Join(errs...)
}

func allOpen(from *lab.Namespace, targets ...netip.AddrPort) error {
	return each(targets, func(to netip.AddrPort) error { return connect(from, to, lab.Patience) })
}

// allRefused returns nil if each target, on which nothing listens, is reached.
func allRefused(from *lab.Namespace, targets ...netip.AddrPort) error {
	return each(targets, func(to netip.AddrPort) error {
		if err := connect(from, to, lab.Patience); !errors.Is(err, syscall.ECONNREFUSED) {
			return errors.Join(fmt.Errorf("%s did not refuse", to), err)
		}
		return nil
	})
}

func allDropped(from *lab.Namespace, targets ...netip.AddrPort) error {
	return each(targets, func(to netip.AddrPort) error { return dropped(from, to) })
}

// overBoth returns some ports of a machine, in both families.
func overBoth(id machine.Identity, ports ...uint16) (targets []netip.AddrPort) {
	for _, port := range ports {
		targets = append(targets, netip.AddrPortFrom(id.V4, port), netip.AddrPortFrom(id.V6, port))
	}
	return targets
}

// closed returns nil if the kubelet answers a member and not the outsider.
func (c *cluster) closed() error {
	return errors.Join(allDropped(c.outsider, kubelet4, kubelet6), readsPods(c.control, kubelet4))
}

// keepProbing starts a probe at each interval until stop is called. The test fails if any of them does.
func keepProbing(t *testing.T, what string, interval time.Duration, probe func() error) (stop func()) {
	var probes sync.WaitGroup
	var rounds, failures atomic.Int64
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Hour)
	probes.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(interval) {
			rounds.Add(1)
			probes.Go(func() {
				if err := probe(); err != nil && failures.Add(1) == 1 {
					t.Errorf("%s, at %s: %v", what, time.Now().Format(time.TimeOnly), err)
				}
			})
		}
	})
	return func() {
		cancel()
		probes.Wait()
		t.Logf("%s: %d of %d rounds failed", what, failures.Load(), rounds.Load())
	}
}

// keepOut has the outsider try some ports without pause. It must never be answered, not even by a reset.
func (c *cluster) keepOut(t *testing.T, interval time.Duration, targets ...netip.AddrPort) (stop func()) {
	return keepProbing(t, fmt.Sprint("keeping the outsider from ", targets), interval, func() error {
		return each(targets, func(to netip.AddrPort) error {
			// That is the router's word for a guest that is down.
			if err := dropped(c.outsider, to); !errors.Is(err, syscall.EHOSTUNREACH) {
				return err
			}
			return nil
		})
	})
}

// whileProbing runs change while the outsider and a member each try the kubelet without pause.
// The outsider must never be answered, and the member always.
func (c *cluster) whileProbing(t *testing.T, change func()) {
	defer c.keepOut(t, 20*time.Millisecond, kubelet4, kubelet6)()
	// Each of these costs the emulated kubelet an accept.
	defer keepProbing(t, "letting a member in", 200*time.Millisecond, func() error { return connect(c.control, kubelet4, lab.Patience) })()
	change()
}
