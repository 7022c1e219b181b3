package server

import (
	"crypto/tls"
	"crypto/x509"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"portguard/internal/policy"
)

func serve(t *testing.T, handler http.HandlerFunc) *httptest.Server {
	t.Helper()
	target := httptest.NewServer(handler)
	t.Cleanup(target.Close)
	return target
}

func TestRelayGivesOnlyTheStatus(t *testing.T) {
	s := start(t, Options{})
	target := serve(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("X-Secret", "secret")
		switch r.URL.RequestURI() {
		case "/up?verbose":
			_, _ = io.WriteString(w, "secret")
		case "/empty":
			w.WriteHeader(http.StatusNoContent)
		case "/moved":
			http.Redirect(w, r, "/up?verbose", http.StatusFound)
		case "/stuck":
			<-r.Context().Done()
		default:
			http.Error(w, "secret", http.StatusUnauthorized)
		}
	})
	closed := serve(t, nil)
	closed.Close()
	s.SetHealthChecks([]policy.HealthCheck{
		{Name: "up", URL: target.URL + "/up?verbose"},
		{Name: "empty", URL: strings.Replace(target.URL, "127.0.0.1", "localhost", 1) + "/empty"},
		{Name: "moved", URL: target.URL + "/moved"},
		{Name: "stuck", URL: target.URL + "/stuck"},
		{Name: "refuses", URL: target.URL},
		{Name: "closed", URL: closed.URL},
	})
	for name, want := range map[string]string{
		"up?url=/moved": " 200 ", "empty": " 200 ", "moved": " 503 ", "stuck": " 503 ", "refuses": " 503 ", "closed": " 503 ",
		"up/more": " 404 ", "other": " 404 ",
	} {
		if got := exchange(t, s, "GET /healthz/"+name+" HTTP/1.0\r\n\r\n", false); !strings.Contains(got, want) || strings.Contains(got, "secret") {
			t.Errorf("%s: got %q, want %s", name, got, want)
		}
	}
	s.SetHealthChecks([]policy.HealthCheck{{Name: "moved", URL: target.URL + "/empty"}})
	s.want(t, nil, "/healthz/moved", http.StatusOK)
	s.want(t, nil, "/healthz/up", http.StatusNotFound)
}

func TestRelayCachesAndLogsOnlyChanges(t *testing.T) {
	s := start(t, Options{})
	var asked, status atomic.Int64
	status.Store(http.StatusInternalServerError)
	target := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		asked.Add(1)
		w.WriteHeader(int(status.Load()))
	})
	checks := []policy.HealthCheck{{Name: "a", URL: target.URL}}
	began := time.Now()
	var clients sync.WaitGroup
	for range 30 {
		s.SetHealthChecks(checks)
		clients.Go(func() { s.want(t, nil, "/healthz/a", http.StatusServiceUnavailable) })
	}
	clients.Wait()
	if allowed := 1 + int64(time.Since(began)/resultLifetime); asked.Load() > allowed {
		t.Errorf("the target was asked %d times, and %d are allowed", asked.Load(), allowed)
	}
	status.Store(http.StatusOK)
	s.await(t, nil, "/healthz/a", http.StatusOK)
	if log := s.logged(); strings.Count(log, "\n") != 2 || !strings.Contains(log, "status 500") {
		t.Errorf("want one failure and one recovery:\n%s", log)
	}
}

func TestRelayUsesItsCertificates(t *testing.T) {
	s := start(t, Options{})
	ca, foreign := issue(t, nil), issue(t, nil)
	target := httptest.NewUnstartedServer(someMetrics)
	target.Config.ErrorLog = log.New(io.Discard, "", 0)
	target.TLS = &tls.Config{
		Certificates: []tls.Certificate{issue(t, ca, x509.ExtKeyUsageServerAuth).pair},
		ClientAuth:   tls.RequireAndVerifyClientCert, ClientCAs: trusting(ca).RootCAs,
	}
	target.StartTLS()
	defer target.Close()
	good, stale := issue(t, ca, x509.ExtKeyUsageClientAuth), issue(t, foreign, x509.ExtKeyUsageClientAuth)
	s.SetHealthChecks([]policy.HealthCheck{
		{Name: "good", URL: target.URL, CA: ca.certFile, Cert: good.certFile, Key: good.keyFile},
		{Name: "stale", URL: target.URL, CA: ca.certFile, Cert: stale.certFile, Key: stale.keyFile},
		{Name: "anonymous", URL: target.URL, CA: ca.certFile},
		{Name: "other-ca", URL: target.URL, CA: foreign.certFile, Cert: good.certFile, Key: good.keyFile},
		{Name: "no-file", URL: target.URL, CA: ca.certFile + ".gone"},
	})
	s.want(t, nil, "/healthz/good", http.StatusOK)
	for _, name := range []string{"stale", "anonymous", "other-ca", "no-file"} {
		s.want(t, nil, "/healthz/"+name, http.StatusServiceUnavailable)
	}
	must(t, os.Rename(good.certFile, stale.certFile))
	must(t, os.Rename(good.keyFile, stale.keyFile))
	s.await(t, nil, "/healthz/stale", http.StatusOK)
}

func TestOnlyOwnAddressesAreLocal(t *testing.T) {
	own, err := net.InterfaceAddrs()
	must(t, err)
	for _, address := range own {
		must(t, checkLocal(address.(*net.IPNet).IP.String()))
	}
	for _, host := range []string{"203.0.113.9", "2001:db8:bad::9", "etcd.example"} {
		if checkLocal(host) == nil {
			t.Errorf("%s counts as local", host)
		}
	}
}
