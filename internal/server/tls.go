package server

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"time"

	"portguard/internal/policy/config"
)

// renewalInterval is the least time between two readings of a certificate's files.
const renewalInterval = time.Second

// renewed returns a function that gives what load last read without error. A certificate and its key
// are seldom replaced at the same instant, so a failure keeps the earlier value.
func renewed[T any](log *slog.Logger, load func() (T, error)) (func() T, error) {
	value, err := load()
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	loaded, failing := time.Now(), false
	return func() T {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(loaded) < renewalInterval {
			return value
		}
		next, err := load()
		if err == nil {
			value = next
		} else if !failing {
			log.Warn("the earlier certificate stays in use", "error", err)
		}
		loaded, failing = time.Now(), err != nil
		return value
	}, nil
}

func loadKeyPair(certFile, keyFile string) (*tls.Certificate, error) {
	cert, certErr := config.ReadFile(certFile)
	key, keyErr := config.ReadFile(keyFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("%s and %s must hold a PEM certificate and its key: %w", certFile, keyFile, err)
	}
	return &pair, nil
}

func loadAuthorities(file string) (*x509.CertPool, error) {
	text, err := config.ReadFile(file)
	if err != nil {
		return nil, err
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(text) {
		return nil, fmt.Errorf("%s must hold a CA certificate in PEM form", file)
	}
	return pool, nil
}

// serverTLS returns nil for plain HTTP.
func serverTLS(o Options) (*tls.Config, error) {
	switch {
	case (o.TLSCert == "") != (o.TLSKey == ""):
		return nil, errors.New("HTTPS needs both --tls-cert and --tls-key")
	case o.TLSCert == "" && o.MetricsClientCA != "":
		return nil, errors.New("--metrics-client-ca needs HTTPS: add --tls-cert and --tls-key")
	case o.TLSCert == "":
		return nil, nil
	}
	certificate, err := renewed(o.Logger, func() (*tls.Certificate, error) { return loadKeyPair(o.TLSCert, o.TLSKey) })
	if err != nil {
		return nil, err
	}
	config := &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return certificate(), nil },
	}
	if o.MetricsClientCA != "" {
		// /metrics checks the chain, so that no certificate, or a foreign one, ever fails a health check.
		config.ClientAuth = tls.RequestClientCert
	}
	return config, nil
}

// requireClientCertificate wraps o.Metrics, if the options ask for that.
func requireClientCertificate(o Options) (http.Handler, error) {
	if o.MetricsClientCA == "" {
		return o.Metrics, nil
	}
	authorities, err := renewed(o.Logger, func() (*x509.CertPool, error) { return loadAuthorities(o.MetricsClientCA) })
	if err != nil {
		return nil, err
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if !trusted(r.TLS.PeerCertificates, authorities()) {
			http.Error(w, "/metrics needs a client certificate from the configured CA", http.StatusForbidden)
			return
		}
		o.Metrics.ServeHTTP(w, r)
	}), nil
}

func trusted(chain []*x509.Certificate, authorities *x509.CertPool) bool {
	if len(chain) == 0 {
		return false
	}
	intermediates := x509.NewCertPool()
	for _, certificate := range chain[1:] {
		intermediates.AddCert(certificate)
	}
	_, err := chain[0].Verify(x509.VerifyOptions{
		Roots: authorities, Intermediates: intermediates, KeyUsages: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	})
	return err == nil
}
