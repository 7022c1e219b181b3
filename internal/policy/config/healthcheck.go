package config

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"

	"portguard/internal/policy"
	"portguard/internal/wording"

	"go.yaml.in/yaml/v4"
)

// ParseHealthChecks reads only the healthChecks of a policy file, which then needs no rules, and no
// access to its zone files. The error is Problems.
func ParseHealthChecks(path string, text []byte, read ReadFunc) ([]policy.HealthCheck, error) {
	r := newReader(path, read)
	fields, _ := r.topLevel(text)
	checks := r.healthChecks(r.withIncludes(fields, len(text)))
	if err := r.Err(); err != nil {
		return nil, err
	}
	return checks, nil
}

func (r *reader) healthChecks(parts []part) (checks []policy.HealthCheck) {
	const most = 64
	named := map[string]policy.Position{}
	r.each(parts, "healthChecks", func(n *yaml.Node) {
		for _, item := range items(n) {
			if len(checks) == most {
				r.Failf(r.at(item), "the policy has more than the limit of %d health checks: remove some", most)
				return
			}
			check := r.healthCheck(item)
			if first, repeated := named[check.Name]; repeated && check.Name != "" {
				r.Failf(r.at(item), "the health check name %q is repeated: the one %s has it, so choose another", check.Name, first.SeenFrom(r.at(item)))
			}
			checks, named[check.Name] = append(checks, check), r.at(item)
		}
	})
	return checks
}

func (r *reader) healthCheck(n *yaml.Node) policy.HealthCheck {
	fields := r.fields(n, "a health check", "name", "url", "ca", "cert", "key")
	file := func(key string) string {
		return value(r, fields[key], key, "", func(path string) (string, error) { return r.resolvePath(path), nil })
	}
	check := policy.HealthCheck{
		Name: value(r, fields["name"], "name", "", parseCheckName),
		URL:  value(r, fields["url"], "url", "", parseLocalURL),
		CA:   file("ca"), Cert: file("cert"), Key: file("key"),
	}
	switch {
	case fields["name"] == nil || fields["url"] == nil:
		r.Failf(r.at(n), `a health check needs a name and a url, such as {name: etcd, url: "http://127.0.0.1:2381/health"}`)
	case (fields["cert"] == nil) != (fields["key"] == nil):
		r.Failf(r.at(n), "a client certificate needs both `cert` and `key`: add the other")
	case strings.HasPrefix(check.URL, "http:") && check.CA+check.Cert != "":
		r.Failf(r.at(fields["url"]), "`ca`, `cert` and `key` do nothing over http: use https, or remove them")
	}
	return check
}

func parseCheckName(name string) (string, error) {
	if !isIdentifier(name) {
		return "", fmt.Errorf("%s cannot name a health check: %s", wording.Quote(name), identifierRule)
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
		return "", fmt.Errorf("the host %s is not local: use localhost, or an IP address of this node that is not link-local", wording.Quote(u.Hostname()))
	}
	return u.String(), nil
}
