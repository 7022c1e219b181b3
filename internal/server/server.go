// Package server serves /healthz, /readyz, /metrics and the relayed health checks.
// It may face anyone, so a request can cost little, learns little and is never logged.
package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/net/netutil"

	"portguard/internal/policy"
)

// DefaultListen is the address on which the endpoints listen unless told otherwise.
const DefaultListen = "127.0.0.1:9789"

const (
	readTimeout     = 5 * time.Second
	writeTimeout    = 15 * time.Second
	idleTimeout     = 30 * time.Second
	shutdownTimeout = 2 * time.Second
	maxHeaderBytes  = 8 << 10
	// maxConnections keeps clients from using up the descriptors that enforcement needs.
	maxConnections = 512
)

// Options says where and what to serve.
type Options struct {
	// Listen is HOST:PORT.
	Listen string
	// TLSCert and TLSKey name PEM files. With them the server speaks HTTPS only.
	TLSCert, TLSKey string
	// MetricsClientCA names a PEM file. With it, /metrics needs a client certificate that it signed.
	MetricsClientCA string
	// Ready and Live say why /readyz and /healthz fail. They must be cheap; nil never fails.
	Ready, Live func() error
	// Metrics serves /metrics, which does not exist if it is nil.
	Metrics http.Handler
	Logger  *slog.Logger
}

// Server is the HTTP side of the daemon and of the health relay.
type Server struct {
	listener net.Listener
	http     *http.Server
	relay    *relay
}

// New checks the certificates and starts to listen. Requests are answered once Serve runs.
func New(o Options) (*Server, error) {
	o.Logger = cmp.Or(o.Logger, slog.New(slog.DiscardHandler))
	config, err := serverTLS(o)
	if err != nil {
		return nil, err
	}
	s := &Server{relay: &relay{log: o.Logger}}
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", probe(o.Live))
	mux.Handle("GET /readyz", probe(o.Ready))
	mux.Handle("GET /healthz/{name}", s.relay)
	if o.Metrics != nil {
		metrics, err := requireClientCertificate(o)
		if err != nil {
			return nil, err
		}
		mux.Handle("GET /metrics", metrics)
	}
	s.http = &http.Server{
		Handler:                      refuseBodies(mux),
		ReadTimeout:                  readTimeout,
		WriteTimeout:                 writeTimeout,
		IdleTimeout:                  idleTimeout,
		MaxHeaderBytes:               maxHeaderBytes,
		DisableGeneralOptionsHandler: true,
		ErrorLog:                     log.New(serverLog{o.Logger}, "", 0),
	}
	listener, err := net.Listen("tcp", cmp.Or(o.Listen, DefaultListen))
	if err != nil {
		return nil, fmt.Errorf("%w: give --listen a free HOST:PORT of this node, such as %s", err, DefaultListen)
	}
	s.listener = netutil.LimitListener(listener, maxConnections)
	if config != nil {
		s.listener = tls.NewListener(s.listener, config)
	}
	return s, nil
}

// Addr returns the address on which the server listens.
func (s *Server) Addr() net.Addr { return s.listener.Addr() }

// SetHealthChecks replaces what /healthz/NAME serves. It is safe to call at any time.
func (s *Server) SetHealthChecks(checks []policy.HealthCheck) { s.relay.set(checks) }

// Serve answers requests until ctx ends, and then closes the listener and returns nil.
func (s *Server) Serve(ctx context.Context) error {
	failed := make(chan error, 1)
	go func() { failed <- s.http.Serve(s.listener) }()
	defer s.http.Close()
	select {
	case err := <-failed:
		return fmt.Errorf("serve HTTP: %w", err)
	case <-ctx.Done():
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), shutdownTimeout)
	defer cancel()
	if err := s.http.Shutdown(grace); err != nil && !errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("stop serving HTTP: %w", err)
	}
	<-failed
	return nil
}

// probe serves the result of check. The reason for a failure can quote the policy, so only localhost sees it.
func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		var err error
		if check != nil {
			err = check()
		}
		answer(w, err == nil)
		if peer, _ := netip.ParseAddrPort(r.RemoteAddr); err != nil && peer.Addr().IsLoopback() {
			fmt.Fprintln(w, err)
		}
	}
}

func answer(w http.ResponseWriter, healthy bool) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	w.Header().Set("Cache-Control", "no-store")
	if healthy {
		fmt.Fprintln(w, "ok")
		return
	}
	w.WriteHeader(http.StatusServiceUnavailable)
	fmt.Fprintln(w, "unavailable")
}

func refuseBodies(next http.Handler) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		if r.ContentLength != 0 {
			w.Header().Set("Connection", "close")
			http.Error(w, "a request must have no body", http.StatusRequestEntityTooLarge)
			return
		}
		next.ServeHTTP(w, r)
	}
}

// serverLog passes on net/http's own messages, except the one that every TCP health check causes.
type serverLog struct{ log *slog.Logger }

func (l serverLog) Write(message []byte) (int, error) {
	if text := strings.TrimSpace(string(message)); !strings.HasPrefix(text, "http: TLS handshake error") {
		l.log.Warn("the HTTP server reports a problem", "error", text)
	}
	return len(message), nil
}
