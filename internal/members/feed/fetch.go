package feed

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"time"

	_ "golang.org/x/crypto/x509roots/fallback" // The image has no certificates of its own.

	"portguard/internal/addrset"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const mostRedirects, mostTooWide = 5, 3

var (
	// fetchTime covers the whole answer, so a server that drips it out fails too.
	fetchTime = 30 * time.Second
	// downloads bounds how many lists are in memory at once.
	downloads = make(chan struct{}, 8)
)

// fetch returns good itself if nothing has changed.
func (s *Supplier) fetch(ctx context.Context, feed policy.Feed, good *policy.FeedCopy) (fetched *policy.FeedCopy, err error) {
	ctx, cancel := context.WithTimeout(ctx, fetchTime)
	defer cancel()
	if feed.URL == "" {
		fetched, err = s.resolve(ctx, feed.Name, good)
	} else {
		fetched, err = s.download(ctx, feed, good)
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return nil, fmt.Errorf("no whole answer came within %s", fetchTime)
	}
	// Its text repeats the URL, secrets and all.
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	return fetched, err
}

func (s *Supplier) resolve(ctx context.Context, name string, good *policy.FeedCopy) (*policy.FeedCopy, error) {
	// An answer for one IP version alone would cut off the other.
	resolver := cmp.Or(s.Resolver, &net.Resolver{StrictErrors: true})
	addresses, err := resolver.LookupNetIP(ctx, "ip", name)
	if err != nil {
		return nil, err
	}
	var b addrset.Builder
	for _, address := range addresses {
		b.AddAddr(address.Unmap().WithZone(""))
	}
	fetched := &policy.FeedCopy{Members: b.Set(), Entries: len(addresses)}
	if good == nil {
		return fetched, nil
	} else if good.Members.Equal(fetched.Members) {
		return good, nil
	}
	// StrictErrors lets some failures of one query pass, such as a truncated answer that TCP cannot complete.
	for family, network := range map[addrset.Family]string{addrset.IPv4: "ip4", addrset.IPv6: "ip6"} {
		if len(good.Members.RangesOf(family)) > 0 && len(fetched.Members.RangesOf(family)) == 0 {
			if _, err := resolver.LookupNetIP(ctx, network, name); !saysNone(err) {
				return nil, cmp.Or(err, errors.New("the answer lacks one IP version, which the name still has"))
			}
		}
	}
	return fetched, nil
}

// saysNone reports whether DNS, or else /etc/hosts, has answered that there is no such address.
func saysNone(err error) bool {
	failure, ofDNS := errors.AsType[*net.DNSError](err)
	_, ofHosts := errors.AsType[*net.AddrError](err)
	return ofDNS && failure.IsNotFound || ofHosts
}

func (s *Supplier) download(ctx context.Context, feed policy.Feed, good *policy.FeedCopy) (*policy.FeedCopy, error) {
	select {
	case downloads <- struct{}{}:
		defer func() { <-downloads }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	response, err := s.get(ctx, feed.URL, cmp.Or(good, &policy.FeedCopy{}))
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	tooLarge := fmt.Errorf("the list is larger than the limit of %d MiB", config.MaxZoneFileBytes>>20)
	switch {
	case response.StatusCode == http.StatusNotModified && good != nil:
		return good, nil
	case response.StatusCode != http.StatusOK:
		return nil, fmt.Errorf("the server answers %d %s", response.StatusCode, http.StatusText(response.StatusCode))
	case response.ContentLength > config.MaxZoneFileBytes:
		return nil, tooLarge
	}
	raw, err := io.ReadAll(io.LimitReader(response.Body, config.MaxZoneFileBytes+1))
	// A server that sees us hang up can still end its answer in good order.
	if err = cmp.Or(ctx.Err(), err); err != nil {
		return nil, fmt.Errorf("the answer broke off: %w", err)
	}
	if len(raw) > config.MaxZoneFileBytes {
		return nil, tooLarge
	}
	list := config.ParseFetched("the answer", raw, feed)
	if mistakes, ok := errors.AsType[policy.Problems](list.Err()); ok {
		return nil, errors.New(mistakes[0].String())
	}
	return &policy.FeedCopy{
		Members: list.Members, Entries: list.Entries - len(list.TooWide), TooWide: append([]string(nil), list.TooWide[:min(len(list.TooWide), mostTooWide)]...),
		ETag: response.Header.Get("ETag"), Modified: response.Header.Get("Last-Modified"),
	}, nil
}

func (s *Supplier) get(ctx context.Context, address string, good *policy.FeedCopy) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, address, nil)
	if err != nil {
		return nil, err
	}
	for name, value := range map[string]string{"User-Agent": "portguard", "If-None-Match": good.ETag, "If-Modified-Since": good.Modified} {
		if value != "" {
			request.Header.Set(name, value)
		}
	}
	client := *cmp.Or(s.Client, http.DefaultClient)
	client.CheckRedirect = func(next *http.Request, earlier []*http.Request) error {
		switch {
		case len(earlier) > mostRedirects:
			return fmt.Errorf("the server redirects more than %d times", mostRedirects)
		case next.URL.Scheme != "https" && earlier[len(earlier)-1].URL.Scheme == "https":
			return errors.New("the server redirects from https to plain http")
		}
		// The next server need not learn this URL's secrets.
		next.Header.Del("Referer")
		return nil
	}
	return client.Do(request)
}
