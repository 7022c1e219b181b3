package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/lab"
	"portguard/internal/policy"
)

// silence is how long a connection must stay unanswered after the kernel has reported its drop.
const silence = 200 * time.Millisecond

// served checks that the visitor gets the list of pods, over both IP versions.
func (s *stage) served(v visitor) action {
	return s.visit(v, func(ctx context.Context, to netip.AddrPort) (string, error) {
		return "200 OK " + podList, v.get(ctx, to)
	})
}

// dropped checks that the visitor gets no answer, and that it is the named layer which drops its packets.
func (s *stage) dropped(v visitor, layer string) action {
	return s.visit(v, func(ctx context.Context, to netip.AddrPort) (string, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		ended := make(chan error, 1)
		go func() { ended <- v.get(ctx, to) }()
		var quiet <-chan time.Time
		for {
			select {
			case err := <-ended:
				if err == nil {
					return "", errors.New("it was answered")
				}
				return "", fmt.Errorf("no drop was reported: %w", err)
			case event, open := <-s.events:
				if !open {
					return "", errors.New("the guard's events have ended")
				}
				ours := event.Destination == to && slices.Contains(v.Addrs(), event.Source.Addr())
				if ours && event.Action == policy.Drop && event.Layer == layer && quiet == nil {
					quiet = time.After(silence)
				}
			case <-quiet:
				return "dropped by " + layerNames[layer], nil
			}
		}
	})
}

var layerNames = map[string]string{"tc": "the eBPF fast path", "nftables": "nftables"}

func (s *stage) visit(v visitor, try func(context.Context, netip.AddrPort) (string, error)) action {
	return func(ctx context.Context) error {
		for _, addr := range v.targets {
			to := netip.AddrPortFrom(addr, kubeletPort)
			outcome, err := try(ctx, to)
			if err != nil {
				return fmt.Errorf("%s asked %s: %w", v.name, to, err)
			}
			s.sayf("   %-8s -> %-21s %s", v.name, to.String()+"/pods", outcome)
		}
		return nil
	}
}

func (v visitor) get(ctx context.Context, to netip.AddrPort) error {
	ctx, cancel := context.WithTimeout(ctx, lab.Patience)
	defer cancel()
	// A transport goes on dialling after its request has ended, unless it is given this context.
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(_ context.Context, network, address string) (net.Conn, error) {
		return v.DialContext(ctx, network, address)
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+to.String()+"/pods", nil)
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && (response.StatusCode != http.StatusOK || string(body) != podList) {
		err = fmt.Errorf("the answer was %s: %q", response.Status, body)
	}
	return err
}
