package server

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	"portguard/internal/policy"
)

const (
	// resultLifetime bounds how often clients, however many, can make the relay ask a target.
	resultLifetime = time.Second
	checkTimeout   = 3 * time.Second
)

// relay serves /healthz/NAME. A request supplies the name and nothing else.
type relay struct {
	log     *slog.Logger
	mu      sync.Mutex
	targets map[string]*target
}

// target is one health check and its last result.
type target struct {
	check policy.HealthCheck
	// mu is held while asking, so that concurrent requests share one answer.
	mu      sync.Mutex
	asked   time.Time
	failure error
}

func (r *relay) set(checks []policy.HealthCheck) {
	r.mu.Lock()
	defer r.mu.Unlock()
	targets := map[string]*target{}
	for _, check := range checks {
		t := r.targets[check.Name]
		if t == nil || t.check != check {
			t = &target{check: check}
		}
		targets[check.Name] = t
	}
	r.targets = targets
}

func (r *relay) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	r.mu.Lock()
	t := r.targets[request.PathValue("name")]
	r.mu.Unlock()
	if t == nil {
		http.NotFound(w, request)
		return
	}
	answer(w, t.healthy(r.log))
}

// healthy logs only a change of the result.
func (t *target) healthy(log *slog.Logger) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if time.Since(t.asked) < resultLifetime {
		return t.failure == nil
	}
	err := ask(t.check)
	if err != nil && t.failure == nil {
		log.Warn("a health check fails", "name", t.check.Name, "error", err)
	} else if err == nil && t.failure != nil {
		log.Info("a health check passes again", "name", t.check.Name)
	}
	t.asked, t.failure = time.Now(), err
	return err == nil
}

// ask uses a bare transport, which knows no proxy and follows no redirect. Its context is its own,
// since one client's hanging up must not fail the answer that others share.
func ask(check policy.HealthCheck) error {
	config, err := clientTLS(check)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkTimeout)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, check.URL, nil)
	if err != nil {
		return err
	}
	request.Header.Set("User-Agent", "portguard-health-relay")
	transport := &http.Transport{
		DialContext: dialLocal, TLSClientConfig: config, TLSHandshakeTimeout: checkTimeout,
		DisableKeepAlives: true, MaxResponseHeaderBytes: 64 << 10,
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode < http.StatusOK || response.StatusCode >= http.StatusMultipleChoices {
		return fmt.Errorf("the target answered with status %d", response.StatusCode)
	}
	return nil
}

// clientTLS reads the files each time, so that renewed certificates are used.
func clientTLS(check policy.HealthCheck) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if check.CA != "" {
		var err error
		if config.RootCAs, err = loadAuthorities(check.CA); err != nil {
			return nil, err
		}
	}
	if check.Cert != "" {
		pair, err := loadKeyPair(check.Cert, check.Key)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{*pair}
	}
	return config, nil
}

// dialLocal connects to this node only, and never asks DNS.
func dialLocal(ctx context.Context, network, address string) (net.Conn, error) {
	host, port, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	dialer := net.Dialer{Timeout: checkTimeout}
	if strings.EqualFold(host, "localhost") {
		conn, err := dialer.DialContext(ctx, network, net.JoinHostPort("127.0.0.1", port))
		if err != nil {
			return dialer.DialContext(ctx, network, net.JoinHostPort("::1", port))
		}
		return conn, nil
	}
	if err := checkLocal(host); err != nil {
		return nil, err
	}
	return dialer.DialContext(ctx, network, address)
}

func checkLocal(host string) error {
	ip, _ := netip.ParseAddr(host)
	if ip.IsLoopback() {
		return nil
	}
	own, err := net.InterfaceAddrs()
	if err != nil {
		return fmt.Errorf("list this node's addresses: %w", err)
	}
	if !slices.ContainsFunc(own, func(a net.Addr) bool {
		network, ok := a.(*net.IPNet)
		return ok && network.IP.Equal(ip.AsSlice())
	}) {
		return fmt.Errorf("%s is not an address of this node, and the relay asks no other machine: correct the url", host)
	}
	return nil
}
