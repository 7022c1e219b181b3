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

// closed returns nil if the kubelet answers a member and not the outsider.
func (c *cluster) closed() error {
	over6 := make(chan error)
	go func() { over6 <- dropped(c.outsider, kubelet6) }()
	return errors.Join(dropped(c.outsider, kubelet4), <-over6, readsPods(c.control, kubelet4))
}

// whileProbing runs change while the outsider and a member each try the kubelet without pause.
// The outsider must never be answered, and the member always.
func (c *cluster) whileProbing(t *testing.T, change func()) {
	var probes sync.WaitGroup
	var rounds, leaks, losses atomic.Int64
	count := func(failures *atomic.Int64, probe func() error) {
		probes.Go(func() {
			if err := probe(); err != nil && failures.Add(1) == 1 {
				t.Error(err)
			}
		})
	}
	ctx, stop := context.WithTimeout(t.Context(), 3*patience)
	probes.Go(func() {
		for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			count(&leaks, func() error { return dropped(c.outsider, kubelet4) })
			count(&leaks, func() error { return dropped(c.outsider, kubelet6) })
			// Each of these costs the emulated kubelet an accept.
			if rounds.Add(1)%10 == 1 {
				count(&losses, func() error { return connect(c.control, kubelet4, lab.Patience) })
			}
		}
	})
	defer func() {
		stop()
		probes.Wait()
		t.Logf("%d of %d outside connections were answered; %d of a member's failed", leaks.Load(), 2*rounds.Load(), losses.Load())
	}()
	change()
}
