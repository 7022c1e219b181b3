package agent

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/policy/policytest"
	"portguard/internal/state"
)

// killed is the panic with which a fake process dies.
type killed struct{}

// fake is a machine in memory: its kernel, state directory, files, clock and cluster.
type fake struct {
	now state.Instant
	// life counts down the writes until the running process is killed. Zero is never.
	life int

	ruleset  *policy.Ruleset
	loadedAt time.Time
	refuses  bool
	digests  map[*policy.Ruleset]string
	// loading sees each ruleset just before the kernel takes it.
	loading func(*policy.Ruleset)

	stored         state.State
	full, readOnly bool
	timers         map[string]*state.Trial

	files                             map[string]string
	apiDown, noPodRange, noNode, grew bool
	listsDown, noServices             bool
	// session is set while the listed source has an SSH connection, on a port that no rule names.
	session bool
}

func (f *fake) wallClock() time.Time { return time.Unix(0, 0).Add(f.now.Uptime) }

func (f *fake) mayDie() {
	if f.life--; f.life == 0 {
		panic(killed{})
	}
}

func (f *fake) start(timers *state.Trial) *reconciler {
	r := &reconciler{loaded: func(*state.Revision, loader.Result) {}, machine: machine{
		kernel: f, store: f, readFile: f.read, wallClock: f.wallClock,
		now:      func() state.Instant { return f.now },
		readHost: func() (*host.Snapshot, error) { return &host.Snapshot{}, nil },
		cuts:     f.cuts,
		keepBans: func(loader.BanLayers, *host.Snapshot) error { return nil },
		stopTimers: func(except string) {
			f.mayDie()
			maps.DeleteFunc(f.timers, func(id string, _ *state.Trial) bool { return id != except })
		},
	}}
	if err := r.open(timers); err != nil {
		panic(err)
	}
	return r
}

// listed is in every feed, and floating is a Service's address.
var listed, floating = netip.MustParseAddr("198.51.100.7"), netip.MustParseAddr("192.0.2.80")

func cutsSession(rs *policy.Ruleset) bool {
	return rs != nil && rs.Judge(policy.Packet{Source: listed, Protocol: policy.TCP, Port: 2222, Interface: "eth0"}).Action == policy.Drop
}

func (f *fake) cuts(before, after *policy.Ruleset, _ *host.Snapshot, _ string) (cuts []inventory.Cut, _ inventory.Notes, _ error) {
	if f.session && cutsSession(after) && !cutsSession(before) {
		cuts = append(cuts, inventory.Cut{SSH: true, Connection: inventory.Connection{Peer: netip.AddrPortFrom(listed, 4000)}})
	}
	return cuts, nil, nil
}

func (f *fake) read(path string) ([]byte, error) { return []byte(f.files[path]), nil }

func (f *fake) request(path string) (*config.Request, error) {
	return config.Source{Path: path}.ReadWith(new(config.Cache), f.read)
}

func (f *fake) digest() string { return f.digestOf(f.ruleset) }

func (f *fake) digestOf(rs *policy.Ruleset) string {
	if f.digests == nil {
		f.digests = map[*policy.Ruleset]string{nil: ""}
	}
	if _, known := f.digests[rs]; !known {
		f.digests[rs] = rs.Digest()
	}
	return f.digests[rs]
}

func (f *fake) Apply(rs *policy.Ruleset, _ *host.Snapshot) (loader.Result, error) {
	if rs.Mode == policy.Disabled {
		rs = nil
	}
	if f.digestOf(rs) == f.digest() {
		return loader.Result{}, nil
	}
	if f.refuses {
		return loader.Result{}, errors.New("the kernel refuses")
	}
	f.mayDie()
	f.loading(rs)
	f.ruleset, f.loadedAt = rs, f.wallClock()
	f.mayDie()
	return loader.Result{Reloaded: true}, nil
}

func (f *fake) Status(rs *policy.Ruleset, _ *host.Snapshot) (loader.Status, error) {
	return loader.Status{
		Present: f.ruleset != nil, Digest: f.digest(), LoadedAt: f.loadedAt,
		Enforcing: rs != nil && f.digestOf(rs) == f.digest(),
	}, nil
}

// Load gives revisions as a disk does: with no parsed policy.
func (f *fake) Load() (state.State, error) {
	unparsed := func(r *state.Revision) *state.Revision {
		if r == nil {
			return nil
		}
		copied := *r
		copied.Policy = nil
		return &copied
	}
	loaded := f.stored
	if loaded.Good = unparsed(loaded.Good); loaded.Trial != nil {
		trial := *loaded.Trial
		trial.Revision, trial.Previous, loaded.Trial = unparsed(trial.Revision), unparsed(trial.Previous), &trial
	}
	return loaded, nil
}

// Save writes the records in the order of the real store.
func (f *fake) Save(s state.State) error {
	var good error
	if s.Good != nil && s.Good.Disabled() {
		good = put(f, &f.stored.Good, nil)
	} else if s.Good != nil {
		good = put(f, &f.stored.Good, s.Good)
	}
	return cmp.Or(good, put(f, &f.stored.Unconfirmed, s.Unconfirmed), put(f, &f.stored.Trial, s.Trial))
}

func put[T any](f *fake, record **T, value *T) error {
	if *record == value {
		return nil
	}
	if f.readOnly || f.full && value != nil {
		return errors.New("the disk refuses")
	}
	f.mayDie()
	*record = value
	return nil
}

func (f *fake) Supply(_ context.Context, in *members.Inputs) {
	last := in.Facts
	in.Facts.Feeds = map[string]*policy.FeedCopy{}
	maps.Copy(in.Facts.Feeds, last.Feeds)
	for _, p := range in.Policies {
		for _, feed := range in.Facts.Unfetched(p) {
			if !f.listsDown {
				in.Facts.Feeds[feed.Key()] = &policy.FeedCopy{Members: addrset.MustParse(listed.String() + "/32"), Entries: 1}
			}
		}
	}
	if !slices.ContainsFunc(in.Policies, func(p *policy.Policy) bool { return p.Kubernetes }) {
		return
	}
	if in.Incomplete = f.apiDown; f.apiDown {
		return
	}
	feeds := in.Facts.Feeds
	in.Facts = policytest.KnownCluster()
	in.Facts.Feeds, in.Facts.LoadBalancers, in.Facts.LoadBalancersKnown = feeds, last.LoadBalancers, last.LoadBalancersKnown
	if !f.noServices && slices.ContainsFunc(in.Policies, func(p *policy.Policy) bool { return p.LoadBalancers }) {
		in.Facts.LoadBalancers, in.Facts.LoadBalancersKnown = policytest.Prefixes(floating.String()+"/32"), true
	}
	in.Facts.Labels, in.Facts.LabelsKnown = map[string]string{"role": "worker"}, true
	in.Facts.FromNodes["role=bastion"] = policytest.Prefixes("10.0.0.6/32")
	if f.noNode {
		in.Facts.Labels, in.Facts.LabelsKnown = nil, false
	}
	if f.noPodRange {
		in.Facts.Zones[policy.ZonePods] = policytest.Prefixes()
	}
	if f.grew {
		in.Facts.Zones[policy.ZoneNodes] = append(in.Facts.Zones[policy.ZoneNodes], policytest.Prefixes("10.0.9.9/32")...)
	}
}

func (f *fake) gather(r *reconciler, file *members.File, asked ...*policy.Policy) {
	in := members.Inputs{File: file, Policies: append(r.policies(), asked...), Facts: r.in.Facts}
	if file != nil && file.Request != nil {
		in.Policies = append(in.Policies, file.Request.Policy)
	}
	r.in = members.Gather(context.Background(), in, f)
}
