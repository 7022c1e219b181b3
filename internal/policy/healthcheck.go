package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// HealthCheck is a local URL whose status is served as /healthz/NAME. Its paths are resolved, and may be empty.
type HealthCheck struct{ Name, URL, CA, Cert, Key string }

// ParseHealthChecks reads only the healthChecks of a policy file, which then needs no rules, and no
// access to its zone files. The error is Problems.
func ParseHealthChecks(path string, text []byte) ([]HealthCheck, error) {
	r := &reader{path: path}
	fields, _ := r.topLevel(text)
	checks := r.healthChecks(fields["healthChecks"])
	if err := r.err(); err != nil {
		return nil, err
	}
	return checks, nil
}

func (r *reader) healthChecks(n *yaml.Node) []HealthCheck {
	const most = 64
	var checks []HealthCheck
	for i, item := range items(n) {
		if i == most {
			r.failf(r.at(item), "the policy has more than the limit of %d health checks: remove some", most)
			break
		}
		check := r.healthCheck(item)
		if check.Name != "" && slices.ContainsFunc(checks, func(c HealthCheck) bool { return c.Name == check.Name }) {
			r.failf(r.at(item), "the health check name %q is repeated: choose another", check.Name)
		}
		checks = append(checks, check)
	}
	return checks
}

func (r *reader) healthCheck(n *yaml.Node) HealthCheck {
	fields := r.fields(n, "a health check", "name", "url", "ca", "cert", "key")
	file := func(key string) string {
		return value(r, fields[key], key, "", func(path string) (string, error) { return r.resolvePath(path), nil })
	}
	check := HealthCheck{
		Name: value(r, fields["name"], "name", "", parseCheckName),
		URL:  value(r, fields["url"], "url", "", parseLocalURL),
		CA:   file("ca"), Cert: file("cert"), Key: file("key"),
	}
	switch {
	case fields["name"] == nil || fields["url"] == nil:
		r.failf(r.at(n), `a health check needs a name and a url, such as {name: etcd, url: "http://127.0.0.1:2381/health"}`)
	case (fields["cert"] == nil) != (fields["key"] == nil):
		r.failf(r.at(n), "a client certificate needs both `cert` and `key`: add the other")
	case strings.HasPrefix(check.URL, "http:") && check.CA+check.Cert != "":
		r.failf(r.at(fields["url"]), "`ca`, `cert` and `key` do nothing over http: use https, or remove them")
	}
	return check
}

func parseCheckName(name string) (string, error) {
	if !isIdentifier(name) {
		return "", fmt.Errorf("%s cannot name a health check: %s", quote(name), identifierRule)
	}
	return name, nil
}

// parseLocalURL refuses host names, so that DNS never chooses the target.
// Whether an address is this node's own is known only when the relay connects.
func parseLocalURL(text string) (string, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" {
		return "", errors.New("bad url: write one such as https://127.0.0.1:6443/readyz")
	}
	if u.User != nil {
		return "", errors.New("the url holds a user name or password: use a client certificate instead")
	}
	if u.Port() != "" {
		if _, err := parseDecimal(u.Port(), "a port", 1, 65535); err != nil {
			return "", fmt.Errorf("bad port in the url: %w", err)
		}
	}
	ip, _ := netip.ParseAddr(u.Hostname())
	if !strings.EqualFold(u.Hostname(), "localhost") && !ip.IsLoopback() && !ip.IsGlobalUnicast() {
		return "", fmt.Errorf("the host %s is not local: use localhost, or an IP address of this node that is not link-local", quote(u.Hostname()))
	}
	return u.String(), nil
}
