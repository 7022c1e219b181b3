package rollout

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/dynamic"

	"portguard/internal/members"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
)

const (
	// A pass looks at every node, so passes are spaced out however many nodes report.
	passInterval = 250 * time.Millisecond
	// pollInterval is for what raises no signal: a Node's readiness, and a node's silence.
	pollInterval = 3 * time.Second
	// installInterval is for the CRDs, which many clusters never get.
	installInterval = 15 * time.Second
	// orphanTime lets a daemon start before its Node exists.
	orphanTime = 10 * time.Minute
	atOnce     = 16
)

// Controller rolls every NodeGuardPolicy out, for one term of a leader.
type Controller struct {
	Client dynamic.Interface
	// Nodes returns the Nodes by name, or nil while they are not all known.
	Nodes func() map[string]*kube.Node
	// Leads reports whether no other replica can have taken over.
	Leads  func() bool
	Logger *slog.Logger
	// NeedsChanged is raised when Supply has more to give.
	NeedsChanged members.Signal

	policies resource[Policy]
	states   resource[State]
	kubelets prober

	mu sync.Mutex
	// inUse holds, by name, the revisions that a node may be asked to enforce.
	inUse map[string]*policy.Policy
	// outdated holds the resource versions of the policies, and generations those of the states, that our writes have superseded.
	outdated    map[string]string
	generations map[string]metav1.ObjectMeta
}

// Supply implements members.Supplier, with the policies whose members have to be published. Any goroutine may call it.
func (c *Controller) Supply(_ context.Context, in *members.Inputs) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(c.inUse)) {
		in.Policies = append(in.Policies, c.inUse[name])
	}
}

// Run works until ctx ends. In a cluster without the CRDs, or the rights to them, it waits for those.
func (c *Controller) Run(ctx context.Context) {
	c.policies.client, c.states.client = c.Client.Resource(Policies), c.Client.Resource(States)
	c.outdated, c.generations = map[string]string{}, map[string]metav1.ObjectMeta{}
	if c.awaitResources(ctx); ctx.Err() != nil {
		return
	}
	wake := members.NewSignal()
	policies, states := c.policies.follow(ctx, "", wake), c.states.follow(ctx, "", wake)
	for failed := ""; ctx.Err() == nil; sleep(ctx, passInterval, nil) {
		if !policies.synced() || !states.synced() {
			continue
		}
		if err := c.pass(ctx, policies.list(), states.list()); err == nil {
			failed = ""
		} else if ctx.Err() == nil && !apierrors.IsConflict(err) && err.Error() != failed {
			failed = err.Error()
			c.Logger.Error("the roll-out cannot go on, and is tried again", "error", err)
		}
		sleep(ctx, pollInterval, wake)
	}
}

func (c *Controller) awaitResources(ctx context.Context) {
	for told := false; ctx.Err() == nil; sleep(ctx, installInterval, nil) {
		_, err := c.policies.client.List(ctx, metav1.ListOptions{Limit: 1})
		if err == nil {
			return
		}
		if !told && (apierrors.IsNotFound(err) || apierrors.IsForbidden(err)) {
			told = true
			c.Logger.Info("no NodeGuardPolicy is rolled out until the controller can list them", "reason", err)
		}
	}
}

func (c *Controller) pass(ctx context.Context, policies []*Policy, states []*State) error {
	c.noteRevisions(policies)
	if len(states)+len(policies) == 0 || !c.showsOurWrites(policies, states) {
		return nil
	}
	nodes, here := c.Nodes(), ownAddresses()
	if nodes == nil {
		return nil
	}
	var writers errgroup.Group
	writers.SetLimit(atOnce)
	write := func(do func() error) {
		writers.Go(func() error {
			if !c.Leads() {
				return nil
			}
			return do()
		})
	}
	following := map[string][]member{}
	for _, state := range states {
		m := member{State: state, node: nodes[state.Name]}
		m.hostsController = m.node != nil && slices.Contains(here, m.node.Kubelet.Addr())
		if following[state.Status.Policy] = append(following[state.Status.Policy], m); m.node == nil && state.Spec.Trial == nil && time.Since(state.CreationTimestamp.Time) > orphanTime {
			write(func() error { return c.states.client.Delete(ctx, state.Name, metav1.DeleteOptions{}) })
		}
	}
	for _, p := range policies {
		slices.SortFunc(following[p.Name], inTurn)
		status, assignments := plan{p, following[p.Name], time.Now(), func(m []member) []bool { return c.kubelets.answer(ctx, m) }}.next()
		if !equality.Semantic.DeepEqual(status, p.Status) {
			write(func() error { return c.writeStatus(ctx, p, status) })
		}
		for name, assignment := range assignments {
			write(func() error { return c.assign(ctx, name, assignment) })
		}
	}
	return writers.Wait()
}

func inTurn(a, b member) int {
	if a.hostsController != b.hostsController {
		return map[bool]int{true: 1, false: -1}[a.hostsController]
	}
	return cmp.Compare(a.Name, b.Name)
}

func ownAddresses() (own []netip.Addr) {
	addresses, _ := net.InterfaceAddrs() // They only affect the order.
	for _, address := range addresses {
		if prefix, err := netip.ParsePrefix(address.String()); err == nil {
			own = append(own, prefix.Addr())
		}
	}
	return own
}

func (c *Controller) noteRevisions(policies []*Policy) {
	c.mu.Lock()
	defer c.mu.Unlock()
	inUse, changed := map[string]*policy.Policy{}, false
	for _, p := range policies {
		for _, revision := range []Revision{p.Status.LastGood, p.Status.Target} {
			if known := c.inUse[revision.Name]; known != nil {
				inUse[revision.Name] = known
			} else if request, err := parse(p.Name, revision.Text, config.Overrides{}); err == nil {
				inUse[revision.Name], changed = request.Policy, true
			}
		}
	}
	// The nodes go on enforcing a policy whose object is deleted, so its members are still published.
	if len(policies) > 0 {
		c.inUse = inUse
	}
	if changed {
		c.NeedsChanged.Raise()
	}
}

// showsOurWrites keeps a pass from starting a second wave because it cannot see the first yet.
func (c *Controller) showsOurWrites(policies []*Policy, states []*State) bool {
	return !slices.ContainsFunc(policies, func(p *Policy) bool { return c.outdated[p.Name] == p.ResourceVersion }) &&
		!slices.ContainsFunc(states, func(s *State) bool {
			written := c.generations[s.Name]
			return written.UID == s.UID && written.Generation > s.Generation
		})
}

func (c *Controller) writeStatus(ctx context.Context, p *Policy, status PolicyStatus) error {
	written, err := c.policies.replace(ctx, p.Name, p.ResourceVersion, "status", status)
	if err != nil || written.ResourceVersion == p.ResourceVersion {
		return err
	}
	if status.Phase != p.Status.Phase || status.ObservedGeneration != p.Status.ObservedGeneration {
		c.Logger.Info("roll-out", "policy", p.Name, "revision", status.Target.Name, "phase", status.Phase, "reason", status.Message)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outdated[p.Name] = p.ResourceVersion
	return nil
}

func (c *Controller) assign(ctx context.Context, node string, assignment Assignment) error {
	written, err := c.states.replace(ctx, node, "", "spec", assignment)
	if err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.generations[node] = metav1.ObjectMeta{UID: written.UID, Generation: written.Generation}
	return nil
}
