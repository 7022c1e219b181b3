package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"portguard/internal/lab"
)

const (
	bulkIn  = "Bulk TCP from a member: Gbit/s"
	bulkOut = "Bulk TCP to a member: Gbit/s"
)

// compared names the guards under which a service is measured.
var compared = []string{noGuard, bothLayers, peerStateful, peerIpset}

// measureService measures what a member gets from a guarded port, on a node with one core.
func (b *bench) measureService(ctx context.Context) error {
	// Threads that wait in the kernel must not have to wait for Go's scheduler too.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(8))
	chosen := slices.DeleteFunc(slices.Clone(b.guards), func(g guard) bool { return !slices.Contains(compared, g.name) })
	return b.eachZone(ctx, "service", b.families, b.sizesOr(zoneSizes...), func(z *zone) (err error) {
		frames := map[flood][][]byte{}
		for _, f := range floods {
			if frames[f], err = f.of.frames(z, 0); err != nil {
				return err
			}
		}
		var services []*service
		serve := func(n *node) error {
			s, err := newService(n, z, chosen[len(services)], b)
			services = append(services, s)
			return err
		}
		return b.withGuarded(ctx, z, chosen, serve, func([]*node) (err error) {
			inTurn := func(measure func(*service) error) {
				for i := 0; i < len(services) && err == nil; i++ {
					if err = errors.Join(measure(services[i]), ctx.Err()); err != nil {
						err = fmt.Errorf("%s: %w", chosen[i].title, err)
					}
				}
			}
			for range min(b.rounds, 13) {
				for _, f := range floods {
					inTurn(func(s *service) error { return s.timeRequests(f, frames[f]) })
				}
				inTurn(func(s *service) error { return s.converse(s.gauge(bulkIn), s.pour) })
				inTurn(func(s *service) error { return s.converse(s.pour, s.gauge(bulkOut)) })
			}
			return err
		})
	})
}

// service is a guarded TCP port, and a member at the other end of a veth pair.
type service struct {
	*node
	member   *lab.Namespace
	listener net.Listener

	bench *bench
	zone  *zone
	under guard
}

func newService(n *node, z *zone, under guard, b *bench) (s *service, err error) {
	s = &service{node: n, bench: b, zone: z, under: under}
	if s.member, err = lab.NewNamespace(); err != nil {
		return nil, err
	}
	n.keep(s.member)
	if s.listener, err = n.Listen(fmt.Sprint(":", kubeletPort)); err != nil {
		return nil, err
	}
	n.keep(s.listener)
	member, own := z.members[0].IP(z.family).String(), z.nodeAddress().String()
	return s, errors.Join(lab.Veth(n.Namespace, "eth1", s.member, "eth0"), n.Address("eth1", own), s.member.Address("eth0", member),
		n.Route("eth1", "", member), s.member.Route("eth0", "", own))
}

func (s *service) note(work string, value float64) {
	s.bench.figures.add(figure{s.under.name, work, s.zone.shape}, value)
}

func (s *service) timeRequests(f flood, frames [][]byte) error {
	var waits []time.Duration
	var took time.Duration
	err := s.converse(answerRequests, func(client *os.File) error {
		return f.during(s.node, frames, func() (err error) {
			waits, took, err = makeRequests(client, s.bench.turn)
			return err
		})
	})
	if err != nil {
		return err
	}
	slices.Sort(waits)
	s.note(f.requests(), float64(len(waits))/took.Seconds())
	s.note(f.latency(), float64(waits[len(waits)*99/100])/float64(time.Microsecond))
	// The member's packets hid the flood's in the counters, so its fate is checked now.
	_, err = s.receive(s.zone.family, frames, 0, 10, s.under.dropsNothing())
	return err
}

const chunkSize = 128 << 10

func (s *service) pour(to *os.File) (err error) {
	chunk := make([]byte, chunkSize)
	for start := time.Now(); err == nil && time.Since(start) < s.bench.turn; {
		_, err = to.Write(chunk)
	}
	return err
}

func (s *service) gauge(work string) func(*os.File) error {
	return func(from *os.File) error {
		start := time.Now()
		// Hiding the types makes io use this buffer, and no smaller one.
		size, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{from}, make([]byte, chunkSize))
		s.note(work, float64(8*size)/float64(time.Since(start)))
		return err
	}
}

// converse connects the member to the node, and runs both ends on the node's core.
func (s *service) converse(server, client func(*os.File) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), lab.Patience)
	defer cancel()
	dialled, err := s.member.DialFrom(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(s.zone.nodeAddress(), kubeletPort))
	if err != nil {
		return err
	}
	accepted, err := s.listener.Accept()
	if err != nil {
		return errors.Join(err, dialled.Close())
	}
	var ends errgroup.Group
	ends.Go(func() error { return onNodesCore(func() error { return blocking(accepted, server) }) })
	ends.Go(func() error { return onNodesCore(func() error { return blocking(dialled, client) }) })
	return ends.Wait()
}

// blocking makes use wait in the kernel, where the thread keeps its core, and closes the connection afterwards.
func blocking(conn net.Conn, use func(*os.File) error) error {
	var fd int
	err := rawly(conn.(*net.TCPConn), func(original uintptr) (err error) {
		fd, err = unix.FcntlInt(original, unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err := errors.Join(err, conn.Close()); err != nil {
		return err
	}
	patience := unix.NsecToTimeval(int64(lab.Patience))
	err = errors.Join(unix.SetNonblock(fd, false),
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience), unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &patience))
	file := os.NewFile(uintptr(fd), "connection")
	defer file.Close()
	if err != nil {
		return err
	}
	return use(file)
}

func answerRequests(conn *os.File) error {
	answer := []byte("HTTP/1.1 200 OK\r\nContent-Length: 512\r\n\r\n" + strings.Repeat("x", 512))
	for requests := bufio.NewReader(conn); ; {
		if _, err := http.ReadRequest(requests); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := conn.Write(answer); err != nil {
			return err
		}
	}
}

// makeRequests makes one request after another, and returns how long each took, and all together.
func makeRequests(conn *os.File, turn time.Duration) (waits []time.Duration, took time.Duration, err error) {
	answers := bufio.NewReader(conn)
	for start := time.Now(); took < turn; {
		if _, err := io.WriteString(conn, "GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n"); err != nil {
			return nil, 0, err
		}
		answer, err := http.ReadResponse(answers, nil)
		if err != nil {
			return nil, 0, err
		}
		if err := answer.Body.Close(); err != nil { // This reads the rest.
			return nil, 0, err
		}
		now := time.Since(start)
		waits, took = append(waits, now-took), now
	}
	return waits, took, nil
}
