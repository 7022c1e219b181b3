package server

import (
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
)

var someMetrics = http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "some_metric 1") })

func TestProbesFollowTheDaemon(t *testing.T) {
	var ready atomic.Bool
	s := start(t, Options{Metrics: someMetrics, Ready: func() error {
		if ready.Load() {
			return nil
		}
		return errors.New("set zones.pods")
	}})
	s.want(t, nil, "/healthz", http.StatusOK)
	s.want(t, nil, "/metrics", http.StatusOK)
	s.want(t, nil, "/", http.StatusNotFound)
	if status, body := s.get(nil, "/readyz"); status != http.StatusServiceUnavailable || !strings.Contains(body, "set zones.pods") {
		t.Errorf("localhost got %d %q", status, body)
	}
	outside := httptest.NewRecorder()
	s.http.Handler.ServeHTTP(outside, httptest.NewRequest(http.MethodGet, "/readyz", nil))
	if outside.Code != http.StatusServiceUnavailable || outside.Body.String() != "unavailable\n" {
		t.Errorf("another machine got %d %q", outside.Code, outside.Body)
	}
	ready.Store(true)
	s.want(t, nil, "/readyz", http.StatusOK)
}

// exchange sends raw bytes and returns all that comes back until the server hangs up.
func exchange(t *testing.T, s *running, request string, thenClose bool) string {
	t.Helper()
	conn, err := net.Dial("tcp", s.Addr().String())
	must(t, err)
	defer conn.Close()
	must(t, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, request)
	must(t, err)
	if thenClose {
		must(t, conn.(*net.TCPConn).CloseWrite())
	}
	response, err := io.ReadAll(conn)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		t.Errorf("the server kept the connection open after %q", response)
	}
	return string(response)
}

func TestOddRequestsAreAnsweredOrCutOff(t *testing.T) {
	const head = "GET /healthz HTTP/1.1\r\nHost: x\r\n"
	s := start(t, Options{})
	// Several cases wait for a timeout, so all run at once, however few the cores.
	var cases sync.WaitGroup
	defer cases.Wait()
	for name, c := range map[string]struct{ request, want string }{
		"HTTP/1.0 with no Host": {"GET /healthz HTTP/1.0\r\n\r\n", " 200 "},
		"HEAD":                  {"HEAD /readyz HTTP/1.0\r\n\r\n", " 200 "},
		"POST":                  {"POST /healthz HTTP/1.0\r\n\r\n", " 405 "},
		"silence":               {"", ""},
		"unfinished headers":    {head, ""},
		"large headers":         {head + "X: " + strings.Repeat("x", 2*maxHeaderBytes) + "\r\n\r\n", " 431 "},
		"a large body":          {head + "Content-Length: 1000000000\r\n\r\n", " 413 "},
		"an endless body":       {head + "Transfer-Encoding: chunked\r\n\r\n", " 413 "},
	} {
		cases.Go(func() {
			t.Run(name, func(t *testing.T) {
				if got := exchange(t, s, c.request, false); !strings.Contains(got, c.want) || s.logged() != "" {
					t.Errorf("got %q, want %q; log: %s", got, c.want, s.logged())
				}
			})
		})
	}
}

func TestProbesThatHangUpLogNothing(t *testing.T) {
	ca := issue(t, nil)
	own := issue(t, ca, x509.ExtKeyUsageServerAuth)
	s := start(t, Options{TLSCert: own.certFile, TLSKey: own.keyFile})
	for _, request := range []string{"", "\x16\x03\x01", "GET /healthz HTTP/1.0\r\n\r\n"} {
		exchange(t, s, request, true)
	}
	s.want(t, trusting(ca), "/healthz", http.StatusOK)
	if s.logged() != "" {
		t.Errorf("log: %s", s.logged())
	}
}

func TestOnlyMetricsNeedAClientCertificate(t *testing.T) {
	ca, clients, foreign := issue(t, nil), issue(t, nil), issue(t, nil)
	own := issue(t, ca, x509.ExtKeyUsageServerAuth)
	s := start(t, Options{TLSCert: own.certFile, TLSKey: own.keyFile, MetricsClientCA: clients.certFile, Metrics: someMetrics})
	stranger := issue(t, foreign, x509.ExtKeyUsageClientAuth)
	for _, presented := range [][]*identity{nil, {stranger}, {issue(t, clients, x509.ExtKeyUsageServerAuth)}} {
		s.want(t, trusting(ca, presented...), "/metrics", http.StatusForbidden)
		s.want(t, trusting(ca, presented...), "/readyz", http.StatusOK)
	}
	intermediate := issue(t, clients)
	scraper := issue(t, intermediate, x509.ExtKeyUsageClientAuth)
	scraper.pair.Certificate = append(scraper.pair.Certificate, intermediate.pair.Leaf.Raw)
	s.want(t, trusting(ca, scraper), "/metrics", http.StatusOK)

	must(t, os.Rename(foreign.certFile, clients.certFile))
	s.await(t, trusting(ca, stranger), "/metrics", http.StatusOK)
	s.want(t, trusting(ca, scraper), "/metrics", http.StatusForbidden)
}

func TestRenewedCertificateIsPickedUp(t *testing.T) {
	oldCA, newCA := issue(t, nil), issue(t, nil)
	own, next := issue(t, oldCA, x509.ExtKeyUsageServerAuth), issue(t, newCA, x509.ExtKeyUsageServerAuth)
	s := start(t, Options{TLSCert: own.certFile, TLSKey: own.keyFile})
	must(t, os.Rename(next.certFile, own.certFile))
	eventually(t, "the mismatch is logged", func() bool {
		s.want(t, trusting(oldCA), "/healthz", http.StatusOK)
		return strings.Contains(s.logged(), "the earlier certificate stays in use")
	})
	must(t, os.Rename(next.keyFile, own.keyFile))
	s.await(t, trusting(newCA), "/healthz", http.StatusOK)
}

func TestBadOptionsAreExplained(t *testing.T) {
	own, other := issue(t, nil), issue(t, nil)
	taken := start(t, Options{})
	for want, o := range map[string]Options{
		"both --tls-cert and --tls-key": {TLSCert: own.certFile},
		"needs HTTPS":                   {MetricsClientCA: own.certFile},
		"a PEM certificate and its key": {TLSCert: own.certFile, TLSKey: other.keyFile},
		"no such file":                  {TLSCert: own.certFile, TLSKey: own.keyFile + ".gone"},
		"must hold a CA certificate":    {TLSCert: own.certFile, TLSKey: own.keyFile, MetricsClientCA: own.keyFile, Metrics: someMetrics},
		"give --listen a free":          {},
	} {
		o.Listen = taken.Addr().String()
		if _, err := New(o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
