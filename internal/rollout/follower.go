package rollout

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

// errNoRevision is the normal state until the first roll-out has reached the node.
var errNoRevision = errors.New("has no revision for this node to keep")

// Order is a trial that the controller asks for, with its policy.
type Order struct {
	Trial
	Request *config.Request
	// Begun is set if a daemon has already reported on it.
	Begun bool
}

// orders is one reading of the node's Assignment. It is immutable.
type orders struct {
	file  *members.File
	trial *Order
}

// Follower supplies a daemon with a NodeGuardPolicy in place of a file. The revision to keep is that file.
type Follower struct {
	name      string
	overrides config.Overrides
	options   kube.Options
	stirred   members.Signal

	latest  atomic.Pointer[orders]
	report  atomic.Pointer[Report]
	trouble atomic.Pointer[error]
	// supplied belongs to the daemon's loop, and the rest to run.
	supplied *orders

	policies resource[Policy]
	states   resource[State]
	own      mirror[State]
	texts    map[string]string
	parsed   map[string]*members.File
}

// knowsNodes has the daemon follow the cluster whatever its policy says, since a trial must know which peers are nodes.
var knowsNodes = &policy.Policy{Mode: policy.Enforce, Kubernetes: true}

// Follow follows the named policy until ctx ends. saved is the text that the node keeps, which the API may no longer have.
func Follow(ctx context.Context, name string, overrides config.Overrides, saved config.Blob, options kube.Options) (_ *Follower, err error) {
	if options, err = options.WithDefaults(); err != nil {
		return nil, err
	}
	f := &Follower{
		name: name, overrides: overrides, options: options, stirred: members.NewSignal(),
		texts: map[string]string{NameOf(saved): string(saved.Bytes())}, parsed: map[string]*members.File{},
	}
	go f.run(ctx)
	return f, nil
}

// Supply implements members.Supplier. While the API fails, the last orders stand.
func (f *Follower) Supply(_ context.Context, in *members.Inputs) {
	in.Policies = append(in.Policies, knowsNodes)
	if trouble := f.trouble.Load(); trouble != nil && *trouble != nil {
		in.Gaps = append(in.Gaps, members.Gap{Name: kube.NoteAPI, Detail: (*trouble).Error()})
	}
	if f.supplied = f.latest.Load(); f.supplied == nil {
		return
	}
	if in.File = f.supplied.file; in.File.Request != nil {
		in.Policies = append(in.Policies, in.File.Request.Policy)
	}
	if order := f.supplied.trial; order != nil {
		in.Policies = append(in.Policies, order.Request.Policy)
	}
}

// Order returns the trial that goes with the last Supply, or nil.
func (f *Follower) Order() *Order { return cmp.Or(f.supplied, &orders{}).trial }

// Report tells the controller how the node stands. It never waits, and only a change costs a write.
func (f *Follower) Report(report Report) {
	report.Policy = f.name
	if old := f.report.Swap(&report); old == nil || *old != report {
		f.stirred.Raise()
	}
}

func (f *Follower) run(ctx context.Context) {
	const shortest, longest = 250 * time.Millisecond, 8 * time.Second
	for delay := shortest; ctx.Err() == nil; {
		err := f.sync(ctx)
		if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
			err = fmt.Errorf("%w; install deploy/kubernetes/crds.yaml, and grant the daemon's rights to them", err)
		}
		if err != nil {
			err = fmt.Errorf("cannot follow %s: %w", Origin(f.name), err)
			f.latest.CompareAndSwap(nil, &orders{file: &members.File{Err: err}})
		}
		f.trouble.Store(&err)
		f.options.Wake.Raise()
		if err == nil && f.own.synced() {
			delay = shortest
			f.stirred.Wait(ctx)
			continue
		}
		sleep(ctx, wait.Jitter(delay, 0.5), f.stirred)
		delay = min(2*delay, longest)
	}
}

func (f *Follower) sync(ctx context.Context) error {
	if f.own.store == nil {
		if err := f.connect(ctx); err != nil {
			return err
		}
	}
	states := f.own.list()
	switch {
	case len(states) > 0:
	case f.own.synced():
		return f.register(ctx)
	default:
		return nil
	}
	state := states[0]
	err := f.read(ctx, state)
	if report := f.report.Load(); report != nil && *report != state.Status {
		_, failure := f.states.replace(ctx, state.Name, "", "status", report)
		err = errors.Join(err, failure)
	}
	return err
}

func (f *Follower) connect(ctx context.Context) error {
	settings, err := f.options.Config()
	if err != nil {
		return err
	}
	client, err := dynamic.NewForConfig(settings)
	if err != nil {
		return err
	}
	f.policies.client, f.states.client = client.Resource(Policies), client.Resource(States)
	// This also finds out what an informer would only log.
	if _, err = f.states.get(ctx, f.options.NodeName); apierrors.IsNotFound(err) {
		err = f.register(ctx)
	}
	if err == nil {
		f.own = f.states.follow(kube.RouteKlog(ctx, f.options.Logger), fields.OneTermEqualSelector("metadata.name", f.options.NodeName).String(), f.stirred)
	}
	return err
}

func (f *Follower) register(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, requestTime)
	defer cancel()
	var state unstructured.Unstructured
	state.SetGroupVersionKind(groupVersion.WithKind("NodeGuardState"))
	state.SetName(f.options.NodeName)
	if _, err := f.states.client.Create(ctx, &state, metav1.CreateOptions{}); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

// read turns the node's Assignment into orders.
func (f *Follower) read(ctx context.Context, state *State) error {
	spec := state.Spec
	if spec.Policy != f.name {
		spec = Assignment{}
	}
	tries := spec.Trial != nil && spec.Trial.Revision != spec.Revision
	if f.texts[spec.Revision] == "" || tries && f.texts[spec.Trial.Revision] == "" {
		p, err := f.policies.get(ctx, f.name)
		if apierrors.IsNotFound(err) {
			p = &Policy{}
		} else if err != nil {
			return err
		}
		f.texts[p.Status.Target.Name], f.texts[p.Status.LastGood.Name] = p.Status.Target.Text, p.Status.LastGood.Text
		// A new node need not wait for the controller.
		spec.Revision = cmp.Or(spec.Revision, p.Status.LastGood.Name)
	}
	next := &orders{file: f.file(spec.Revision)}
	if tries {
		tried := f.file(spec.Trial.Revision)
		if tried.Err != nil {
			return tried.Err
		}
		next.trial = &Order{*spec.Trial, tried.Request, state.Status.Trial == spec.Trial.ID}
	}
	f.latest.Store(next)
	if next.file.Err == nil && !tries {
		maps.DeleteFunc(f.texts, func(name, _ string) bool { return name != spec.Revision })
		maps.DeleteFunc(f.parsed, func(name string, _ *members.File) bool { return name != spec.Revision })
	}
	return nil
}

// file returns the same value for as long as a revision is in use, which is how the daemon knows that nothing has changed.
func (f *Follower) file(revision string) *members.File {
	text := f.texts[revision]
	if text == "" {
		revision = ""
	}
	if f.parsed[revision] == nil {
		file := &members.File{Renewed: true, Err: fmt.Errorf("%s %w; `kubectl get nodeguardpolicies` says why", Origin(f.name), errNoRevision)}
		if text != "" {
			file.Request, file.Err = parse(f.name, text, f.overrides)
		}
		f.parsed[revision] = file
	}
	return f.parsed[revision]
}
