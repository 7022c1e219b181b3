package agenttest

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/server"
)

// silence is how long a connection must go unanswered to count as dropped. The kernel answers within the send.
const silence = 100 * time.Millisecond

// Knock returns nil if a connection from the namespace is answered, and is not patient.
// The kernel times the silence, so that a stall of this process cannot pass for a drop.
func Knock(from *lab.Namespace, to netip.Addr, port uint16) error {
	fd, err := lab.Get(from, func() (int, error) { return unix.Socket(unix.AF_INET6, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0) })
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	if err = unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, new(unix.NsecToTimeval(silence.Nanoseconds()))); err != nil {
		return err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Connect(fd, &unix.SockaddrInet6{Addr: to.As16(), Port: int(port)})
	}
	if err != nil {
		return fmt.Errorf("no answer from %s: %w", netip.AddrPortFrom(to, port), err)
	}
	return nil
}

// probe checks both IP versions of every port, and separates the ports that leak from those that do not answer.
func (n *Node) probe(guarded []uint16) (leaked, unanswered error) {
	var mu sync.Mutex
	var knocks sync.WaitGroup
	for _, port := range []uint16{PortA, PortB, PortC} {
		for _, addr := range n.Node.Addrs() {
			knocks.Go(func() {
				member, outsider := Knock(n.Member.Namespace, addr, port), Knock(n.Outsider.Namespace, addr, port)
				mu.Lock()
				defer mu.Unlock()
				if !slices.Contains(guarded, port) {
					unanswered = errors.Join(unanswered, outsider)
				} else if outsider == nil {
					leaked = fmt.Errorf("the outsider reaches %s", netip.AddrPortFrom(addr, port))
				}
				unanswered = errors.Join(unanswered, member)
			})
		}
	}
	knocks.Wait()
	return leaked, unanswered
}

// Guards checks that the outsider is kept from just these ports now, and the member from none.
func (n *Node) Guards(ports ...uint16) {
	n.t.Helper()
	labtest.Eventually(n.t, func() error {
		leaked, unanswered := n.probe(ports)
		labtest.Check(n.t, leaked)
		return unanswered
	})
}

// AwaitGuards waits until Guards would pass.
func (n *Node) AwaitGuards(ports ...uint16) {
	n.t.Helper()
	labtest.Eventually(n.t, func() error { return errors.Join(n.probe(ports)) })
}

// Besiege has the outsider knock at a port, and the member talk over one connection to it, until the test ends.
// The test fails if the outsider ever gets in or the member's connection breaks.
func (n *Node) Besiege(port uint16) {
	n.t.Helper()
	conn, err := n.Member.DialContext(n.t.Context(), "tcp", netip.AddrPortFrom(n.Node.V4, port).String())
	labtest.Check(n.t, err)
	var siege sync.WaitGroup
	repeat := func(check func() error) {
		siege.Go(func() {
			for ; n.t.Context().Err() == nil; time.Sleep(20 * time.Millisecond) {
				if err := check(); err != nil {
					n.t.Error(err)
					return
				}
			}
		})
	}
	repeat(func() error { return lab.Exchange(conn, lab.Patience) })
	for range 4 {
		repeat(func() error {
			if Knock(n.Outsider.Namespace, n.Node.V4, port) == nil {
				return fmt.Errorf("the outsider got in on port %d", port)
			}
			return nil
		})
	}
	n.t.Cleanup(func() {
		siege.Wait()
		_ = conn.Close()
	})
}

// Get asks the daemon's endpoints. The status is zero if they do not answer.
func (n *Node) Get(path string) (status int, body string) {
	response, err := n.Node.HTTPClient().Get("http://" + server.DefaultListen + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

// AwaitHTTP waits until an endpoint answers with the status.
func (n *Node) AwaitHTTP(path string, want int) {
	n.t.Helper()
	labtest.Eventually(n.t, func() error {
		if status, body := n.Get(path); status != want {
			return fmt.Errorf("%s: want %d, got %d %s", path, want, status, body)
		}
		return nil
	})
}

// Metric returns the value of one of the daemon's metrics that has no labels.
func (n *Node) Metric(name string) float64 {
	n.t.Helper()
	n.AwaitHTTP("/healthz", http.StatusOK)
	_, body := n.Get("/metrics")
	for line := range strings.Lines(body) {
		if text, ok := strings.CutPrefix(line, name+" "); ok {
			value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
			labtest.Check(n.t, err)
			return value
		}
	}
	n.t.Fatalf("there is no metric %s in:\n%s", name, body)
	return 0
}
