package controlplane

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
)

const kubeconfigFormat = `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: %q, certificate-authority-data: %s}}]
users: [{name: test, user: {client-certificate-data: %s, client-key-data: %s}}]
`

// Kubeconfig writes a kubeconfig for a user and returns its path. It names no other file, so it can be copied to a guest.
func (c *ControlPlane) Kubeconfig(user string, groups ...string) (string, error) {
	pair, err := c.Issue(user, groups)
	if err != nil {
		return "", err
	}
	values := []any{c.URL()}
	for _, file := range []string{c.CAFile, pair.Cert, pair.Key} {
		text, err := os.ReadFile(file)
		if err != nil {
			return "", err
		}
		values = append(values, base64.StdEncoding.EncodeToString(text))
	}
	path := c.path(user, ".kubeconfig")
	return path, os.WriteFile(path, fmt.Appendf(nil, kubeconfigFormat, values...), 0o600)
}

// Request calls the API as an administrator and returns the body. A status other than 2xx is an error.
func (c *ControlPlane) Request(ctx context.Context, method, path, contentType string, body []byte) ([]byte, error) {
	return c.request(ctx, method, c.URL()+path, contentType, body)
}

// Store puts values into etcd by key, behind the API server's back. etcd takes 128 at most.
func (c *ControlPlane) Store(ctx context.Context, values map[string][]byte) error {
	var puts []any
	for key, value := range values {
		puts = append(puts, map[string]any{"requestPut": map[string][]byte{"key": []byte(key), "value": value}})
	}
	body, err := json.Marshal(map[string]any{"success": puts})
	if err == nil {
		_, err = c.request(ctx, http.MethodPost, etcdURL+"/v3/kv/txn", "application/json", body)
	}
	return err
}

func (c *ControlPlane) request(ctx context.Context, method, url, contentType string, body []byte) ([]byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", contentType)
	response, err := c.client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode >= http.StatusMultipleChoices {
		err = fmt.Errorf("%s %s: %s: %s", method, request.URL.RequestURI(), response.Status, answer)
	}
	return answer, err
}

func (c *ControlPlane) newClient() (*http.Client, error) {
	cert, certErr := tls.LoadX509KeyPair(c.admin.Cert, c.admin.Key)
	ca, caErr := os.ReadFile(c.CAFile)
	if err := errors.Join(certErr, caErr); err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(ca)
	return &http.Client{Transport: &http.Transport{
		DialContext:       c.namespace.DialContext,
		ForceAttemptHTTP2: true,
		TLSClientConfig:   &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{cert}, MinVersion: tls.VersionTLS12},
	}}, nil
}
