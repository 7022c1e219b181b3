package config

import (
	"errors"
	"fmt"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"
	"golang.org/x/net/idna"

	"portguard/internal/policy"
	"portguard/internal/wording"
)

// MaxFeeds bounds a policy's URLs and DNS names together.
const MaxFeeds = 256

// feeds reads a zone's `urls` and `names`.
func (r *reader) feeds(fields map[string]*yaml.Node, query string) (feeds []policy.Feed) {
	add := func(w word, feed policy.Feed, usually time.Duration, err error) {
		if r.feedCount++; r.feedCount == MaxFeeds+1 {
			err = fmt.Errorf("the policy has more than the limit of %d URLs and names: remove some", MaxFeeds)
		}
		if err != nil {
			r.Failf(w.at, "%v", err)
			return
		}
		feed.At, feed.Refresh = w.at, value(r, fields["refresh"], "refresh", usually, parseRefresh)
		feeds = append(feeds, feed)
	}
	// A URL may hold a comma.
	for _, item := range items(fields["urls"]) {
		if w, ok := r.text(item, "an entry of urls"); ok && !r.Exhausted() {
			address, err := parseListURL(w.text)
			if add(w, policy.Feed{URL: address, Query: query}, time.Hour, err); strings.HasPrefix(address, "http:") {
				r.Warnf(w.at, "over plain http, anyone on the way can add members to the list: use https")
			}
		}
	}
	for _, w := range r.words(fields["names"], "names") {
		if name, err := parseHostName(w.text); !r.Exhausted() {
			add(w, policy.Feed{Name: name}, time.Minute, err)
		}
	}
	if n := fields["refresh"]; n != nil && isNull(fields["urls"]) && isNull(fields["names"]) {
		r.Failf(r.at(n), "`refresh` is for `urls` and `names`, and files are followed anyway: remove it")
	}
	return feeds
}

// parseListURL keeps the text out of its error, since a URL can hold a secret.
func parseListURL(text string) (string, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return "", errors.New("bad url: write one such as https://lists.example/admins.txt, or name a local file under `files`")
	}
	return u.String(), nil
}

func parseHostName(text string) (string, error) {
	if _, err := netip.ParseAddr(text); err == nil {
		return "", fmt.Errorf("%s is an address: list it under `cidrs`", text)
	}
	name, err := idna.New(idna.MapForLookup(), idna.VerifyDNSLength(true)).ToASCII(strings.TrimSuffix(text, "."))
	if err != nil {
		return "", fmt.Errorf("%s is no DNS name: write one such as backup.example.org, with no scheme, port or wildcard", wording.Quote(text))
	}
	if strings.HasSuffix(text, ".") {
		name += "."
	}
	return name, nil
}

func parseRefresh(text string) (time.Duration, error) {
	interval, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || interval < time.Second {
		return 0, fmt.Errorf("bad refresh %s: write a time of at least 1s, such as 30s, 15m or 24h", wording.Quote(text))
	}
	return interval, nil
}
