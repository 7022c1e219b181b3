//go:build apiserver

package apiserver

import (
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

// follower is a kube.Cluster under test.
type follower struct {
	*kube.Cluster
	t       *testing.T
	logFile string
	changed members.Signal
}

// follow starts a Cluster; by default as thisNode, with the least rights that its source needs.
func follow(t *testing.T, options kube.Options) *follower {
	t.Helper()
	if options.Kubeconfig == "" {
		options.Kubeconfig = kubeconfigOf(t, tokenFor(options.Members))
	}
	if options.Dial == nil {
		options.Dial = control.DialContext
	}
	log := labtest.Keep(t, func() (*os.File, error) { return os.Create(filepath.Join(t.TempDir(), "log")) })
	options.NodeName, options.Wake = thisNode, members.NewSignal()
	options.Logger = slog.New(slog.NewTextHandler(log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	cluster, err := kube.Start(t.Context(), options)
	labtest.Check(t, err)
	f := &follower{cluster, t, log.Name(), options.Wake}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("notes: %v\n%s", f.Notes(), f.log())
		}
	})
	return f
}

func tokenFor(source kube.Source) string {
	if source == kube.Published {
		return daemonToken
	}
	return directToken
}

// needing returns what a policy with these keys needs.
func needing(t *testing.T, keys string) kube.Needs {
	t.Helper()
	return kube.NeedsOf(policytest.MustParse(t, followingPolicy+", "+keys+"}", nil))
}

func fromNodes(selectors ...string) kube.Needs {
	return kube.Needs{Selectors: publication.Selectors{FromNodes: selectors}}
}

func (f *follower) log() string {
	text, _ := os.ReadFile(f.logFile)
	return string(text)
}

func (f *follower) synced() *follower {
	f.t.Helper()
	labtest.Eventually(f.t, func() error {
		if !f.Synced() {
			return fmt.Errorf("no complete list: %v", f.Notes())
		}
		return nil
	})
	return f
}

// prefixes reads addresses and CIDRs.
func prefixes(entries ...string) []netip.Prefix {
	list := []netip.Prefix{}
	for _, entry := range entries {
		if ip, err := netip.ParseAddr(entry); err == nil {
			entry = fmt.Sprintf("%s/%d", ip, ip.BitLen())
		}
		list = append(list, netip.MustParsePrefix(entry))
	}
	slices.SortFunc(list, netip.Prefix.Compare)
	return list
}

// The names under which membersOf knows the other lists. hostsOf goes before a PodSelector's text.
const podAddresses, loadBalancers, hostsOf = "pod addresses", "load balancers", "hosts of "

// membersOf looks up a well-known zone, or a selector by its text.
func membersOf(facts policy.Facts, name string) ([]netip.Prefix, bool) {
	if name == podAddresses {
		return facts.PodAddresses, facts.PodsListed
	}
	if name == loadBalancers {
		return facts.LoadBalancers, facts.LoadBalancersKnown
	}
	if selector, found := strings.CutPrefix(name, hostsOf); found {
		list, known := facts.PodHosts[selector]
		return list, known
	}
	for _, lists := range []map[string][]netip.Prefix{facts.Zones, facts.FromNodes, facts.FromPods} {
		if list, known := lists[name]; known {
			return list, true
		}
	}
	return nil, false
}

func (f *follower) check(name string, want []string) error {
	if got, known := membersOf(f.Facts(), name); !known || !slices.Equal(got, prefixes(want...)) {
		return fmt.Errorf("%s is %v (known: %t), want %v", name, got, known, want)
	}
	return nil
}

// has checks a zone's members now.
func (f *follower) has(name string, want ...string) {
	f.t.Helper()
	labtest.Check(f.t, f.check(name, want))
}

// gets waits until a zone has exactly these members.
func (f *follower) gets(name string, want ...string) {
	f.t.Helper()
	labtest.Eventually(f.t, func() error { return f.check(name, want) })
}

func (f *follower) doesNotKnow(names ...string) {
	f.t.Helper()
	for _, name := range names {
		if got, known := membersOf(f.Facts(), name); known {
			f.t.Fatalf("%s is known as %v", name, got)
		}
	}
}

// says waits for a note with every one of the phrases.
func (f *follower) says(name string, phrases ...string) {
	f.t.Helper()
	matches := func(note kube.Note) bool {
		return note.Name == name && !slices.ContainsFunc(phrases, func(p string) bool { return !strings.Contains(note.Detail, p) })
	}
	labtest.Eventually(f.t, func() error {
		if !slices.ContainsFunc(f.Notes(), matches) {
			return fmt.Errorf("no note %s with %q", name, phrases)
		}
		return nil
	})
}

func (f *follower) saysNothing() {
	f.t.Helper()
	labtest.Eventually(f.t, func() error { return equal("notes", len(f.Notes()), 0) })
}

func equal[T comparable](what string, got, want T) error {
	if got != want {
		return fmt.Errorf("%s: got %v, want %v", what, got, want)
	}
	return nil
}
