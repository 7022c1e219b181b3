package controlplane

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"time"
)

// Authority is the cluster's one certificate authority.
type Authority struct {
	// CAFile is the path of its certificate.
	CAFile string

	dir  string
	cert *x509.Certificate
	key  *ecdsa.PrivateKey
}

// KeyPair holds the paths of a certificate and its key, both PEM.
type KeyPair struct{ Cert, Key string }

func newAuthority(dir string) (*Authority, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	cert := certificate("ca", nil)
	cert.IsCA, cert.BasicConstraintsValid, cert.KeyUsage = true, true, x509.KeyUsageCertSign
	a := &Authority{dir: dir, cert: cert, key: key}
	pair, err := a.sign(cert, key)
	a.CAFile = pair.Cert
	return a, err
}

// Issue writes a certificate that serves on the given addresses, and that names a user and its groups as a client.
func (a *Authority) Issue(user string, groups []string, addresses ...netip.Addr) (KeyPair, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return KeyPair{}, err
	}
	cert := certificate(user, groups)
	cert.KeyUsage = x509.KeyUsageDigitalSignature
	cert.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth}
	if user == apiServerName {
		cert.DNSNames = []string{user}
	}
	for _, address := range addresses {
		cert.IPAddresses = append(cert.IPAddresses, address.AsSlice())
	}
	return a.sign(cert, key)
}

func certificate(name string, groups []string) *x509.Certificate {
	const margin = 24 * time.Hour // also backwards: a guest's clock may lag
	return &x509.Certificate{
		Subject:   pkix.Name{CommonName: name, Organization: groups},
		NotBefore: time.Now().Add(-margin),
		NotAfter:  time.Now().Add(margin),
	}
}

func (a *Authority) sign(cert *x509.Certificate, key *ecdsa.PrivateKey) (KeyPair, error) {
	certDER, err := x509.CreateCertificate(rand.Reader, cert, a.cert, key.Public(), a.key)
	if err != nil {
		return KeyPair{}, err
	}
	keyDER, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return KeyPair{}, err
	}
	pair := KeyPair{Cert: a.path(cert.Subject.CommonName, ".crt"), Key: a.path(cert.Subject.CommonName, ".key")}
	return pair, errors.Join(writePEM(pair.Cert, "CERTIFICATE", certDER), writePEM(pair.Key, "EC PRIVATE KEY", keyDER))
}

func (a *Authority) path(user, suffix string) string {
	return filepath.Join(a.dir, url.QueryEscape(user)+suffix)
}

func writePEM(path, kind string, der []byte) error {
	return os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600)
}
