package server

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"
)

const patience = 30 * time.Second

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !done(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// running is a server on a port of its own, with its log.
type running struct {
	*Server
	mu  sync.Mutex
	log bytes.Buffer
}

func (r *running) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *running) logged() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.String()
}

func start(t *testing.T, o Options) *running {
	t.Helper()
	t.Parallel()
	r := &running{}
	o.Listen, o.Logger = "127.0.0.1:0", slog.New(slog.NewTextHandler(r, nil))
	var err error
	r.Server, err = New(o)
	must(t, err)
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- r.Serve(ctx) }()
	t.Cleanup(func() {
		stop()
		must(t, <-done)
	})
	return r
}

// get asks over a new connection, with HTTPS if config is set.
func (r *running) get(config *tls.Config, path string) (status int, body string) {
	scheme := "http://"
	if config != nil {
		scheme = "https://"
	}
	client := http.Client{Timeout: patience, Transport: &http.Transport{TLSClientConfig: config, DisableKeepAlives: true}}
	response, err := client.Get(scheme + r.Addr().String() + path)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	text, _ := io.ReadAll(response.Body)
	return response.StatusCode, string(text)
}

func (r *running) want(t *testing.T, config *tls.Config, path string, want int) {
	t.Helper()
	if status, body := r.get(config, path); status != want {
		t.Errorf("%s: got %d %q, want %d; log: %s", path, status, body, want, r.logged())
	}
}

func (r *running) await(t *testing.T, config *tls.Config, path string, want int) {
	t.Helper()
	eventually(t, path+" is "+http.StatusText(want), func() bool {
		status, _ := r.get(config, path)
		return status == want
	})
}

// identity is a certificate for 127.0.0.1 and its key, also as files.
type identity struct {
	pair              tls.Certificate
	certFile, keyFile string
}

// issue makes a CA if issuer is nil.
func issue(t *testing.T, issuer *identity, usage ...x509.ExtKeyUsage) *identity {
	t.Helper()
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	must(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, DNSNames: []string{"localhost"},
		NotAfter: time.Now().Add(time.Hour), ExtKeyUsage: usage, IsCA: len(usage) == 0, BasicConstraintsValid: true,
	}
	parent, signer := template, any(key)
	if issuer != nil {
		parent, signer = issuer.pair.Leaf, issuer.pair.PrivateKey
	}
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	must(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	must(t, err)
	dir := t.TempDir()
	id := &identity{certFile: filepath.Join(dir, "cert"), keyFile: filepath.Join(dir, "key")}
	must(t, os.WriteFile(id.certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o600))
	must(t, os.WriteFile(id.keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600))
	id.pair, err = tls.LoadX509KeyPair(id.certFile, id.keyFile)
	must(t, err)
	return id
}

// trusting returns a client's settings that trust the CA, and present the given certificates.
func trusting(ca *identity, presented ...*identity) *tls.Config {
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AddCert(ca.pair.Leaf)
	for _, id := range presented {
		config.Certificates = append(config.Certificates, id.pair)
	}
	return config
}
