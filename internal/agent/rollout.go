package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"portguard/internal/addrset"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/rollout"
	"portguard/internal/state"
)

var errClosesKubelet = errors.New("would close the kubelet")

// errRolledOut answers a command that would get between the controller and a node.
func errRolledOut(origin string) error {
	return fmt.Errorf("this node follows %s, and only the controller tries and confirms its policies; change that with kubectl", origin)
}

func confirmerOf(trial *state.Trial) string {
	if config.IsObject(trial.Target) {
		return "the controller's confirmation"
	}
	return "`portguard confirm`"
}

// rolloutNode is the daemon's part in the roll-out of a NodeGuardPolicy: it turns an order into a trial, and reports on it.
type rolloutNode struct {
	*daemon
	follower *rollout.Follower
	// order is the ID of the last one that was taken up, and failure says why its trial is over or never began.
	order, failure string
	closesKubelet  bool
}

// joinRollout leaves d.rollout nil if there is none to join. --mode disabled is the way out that needs no API.
func (d *daemon) joinRollout(ctx context.Context) error {
	if d.Policy == "" || d.overrides.Mode == policy.Disabled {
		return nil
	}
	follower, err := rollout.Follow(ctx, d.Policy, d.overrides, cmp.Or(d.Good, disabled()).Text, d.Kube)
	d.rollout = &rolloutNode{daemon: d, follower: follower}
	return err
}

// around makes a pass, with this node's part before and after it. n may be nil, as for soakLeft and withdraw.
func (n *rolloutNode) around(pass func()) {
	if n == nil {
		pass()
		return
	}
	n.obey()
	pass()
	n.tell()
}

// Supply implements members.Supplier. The file guards the node until it has had its first revision, and never again.
func (n *rolloutNode) Supply(ctx context.Context, in *members.Inputs) {
	n.follower.Supply(ctx, in)
	none := in.File
	if none == nil || none.Err == nil || n.Good != nil && config.IsObject(n.Good.Path) {
		return
	}
	in.File = nil
	if n.files.Supply(ctx, in); in.File != nil && errors.Is(in.File.Err, config.ErrNoFile) {
		in.File = none
	}
}

// obey begins the trial that is ordered, and ends one that no longer is.
func (n *rolloutNode) obey() {
	order := n.follower.Order()
	// The controller may confirm a revision just after the node has given up on it.
	if file := n.in.File; file != nil && file.Err == nil && config.IsObject(file.Request.Path) && n.unconfirmed(file.Request) {
		n.markConfirmed(file.Request)
	}
	if order != nil && order.ID == n.order {
		return
	}
	if n.judgeTrial(); n.onTrial() {
		n.endTrial()
	}
	n.order, n.failure = "", ""
	switch {
	case order == nil:
	case order.Begun:
		n.order, n.failure = order.ID, "restarted its daemon during the trial"
	case n.in.File != nil && !n.in.Incomplete && !n.in.Fetching:
		n.order = order.ID
		if err := n.begin(order); err != nil {
			n.failure = "refused the revision: " + strings.ReplaceAll(err.Error(), "\n", "; ")
			n.Logger.Warn("a revision is refused", "revision", order.Revision, "error", err)
		}
	}
}

func (n *rolloutNode) begin(order *rollout.Order) error {
	if err := n.readKernelAndHost(); err != nil {
		return err
	}
	err := n.checkCluster(order)
	if n.closesKubelet = errors.Is(err, errClosesKubelet); err != nil && !order.Force {
		return fmt.Errorf("%w; if that is meant, set spec.rollout.force", err)
	}
	options := Options{Force: order.Force, ConfirmWithin: order.Limit(), target: order.Request.Path}
	_, err = n.node.withTimer(options, func(options Options) (Outcome, error) { return n.apply(order.Request, options) })
	return err
}

// checkCluster refuses a revision that would cut a live connection from a node, or close the kubelet to the control plane.
func (n *rolloutNode) checkCluster(order *rollout.Order) error {
	next, err := state.Resolve(order.Request, n.in.Facts)
	if err != nil {
		return err
	}
	before := n.refreshed(cmp.Or(n.Good, disabled())).Ruleset
	zone := func(name string) addrset.Set { return addrset.Of(n.in.Facts.Zones[name]...) }
	// The kubelet is dialled at its own address, so a tunnel's is no way in.
	servers := zone(policy.ZoneControlPlane).Without(zone(policy.ZonePods)).Without(addrset.Of(n.host.Local...))
	if kubelet, err := netip.ParseAddrPort(order.Kubelet); err == nil && n.closing(before, servers, kubelet) == nil {
		if rule := n.closing(next.Ruleset, servers, kubelet); rule != nil {
			return fmt.Errorf("rule %q %w at %s to the control plane", rule.Name, errClosesKubelet, kubelet)
		}
	}
	cuts, _, err := n.cuts(before, next.Ruleset, n.host, "")
	if err != nil {
		return fmt.Errorf("its live connections cannot be listed: %w", err)
	}
	nodes := zone(policy.ZoneNodes)
	for _, cut := range cuts {
		if nodes.Contains(cut.Peer.Addr()) {
			return fmt.Errorf("rule %q would cut a live connection from the node at %s to %s", cut.Rule, cut.Peer.Addr(), cut.Port)
		}
	}
	return nil
}

// closing returns a rule that drops one of the sources, if all of them in the destination's IP version are dropped.
func (n *rolloutNode) closing(rs *policy.Ruleset, sources addrset.Set, to netip.AddrPort) (rule *policy.Rule) {
	for _, prefix := range n.in.Facts.Zones[policy.ZoneControlPlane] {
		source := prefix.Addr()
		if source.Is4() != to.Addr().Is4() || !sources.Contains(source) {
			continue
		}
		link := n.host.Towards(source, to.Addr())
		if link == nil {
			continue
		}
		packet := n.host.Packet(source, policy.TCP, to.Port(), link.Name)
		packet.Destination = to.Addr()
		verdict := rs.Judge(packet)
		if verdict.Action != policy.Drop {
			return nil
		}
		rule = verdict.Rule
	}
	return rule
}

// soakLeft returns how long the present trial has still to soak.
func (n *rolloutNode) soakLeft() time.Duration {
	if n == nil || !n.onTrial() || n.follower.Order() == nil {
		return 0
	}
	order := n.follower.Order()
	return max(0, n.now().Until(n.Trial.Deadline)-order.Limit()+order.Soak.Duration)
}

// tell reports to the controller.
func (n *rolloutNode) tell() {
	if n.in.File == nil {
		return
	}
	var report rollout.Report
	if n.Good != nil && config.IsObject(n.Good.Path) {
		report.Revision = rollout.NameOf(n.Good.Text)
	}
	order := n.follower.Order()
	if order != nil && order.ID == n.order && n.failure == "" {
		switch {
		case !n.onTrial() && report.Revision != order.Revision:
			n.failure = "undid its trial, which was not confirmed in time or was ended on the node"
		case !n.readBack:
			n.failure = "cannot enforce the revision: " + n.whyNotReady()
		}
	}
	switch {
	case order == nil:
		if err := cmp.Or(n.file.err, n.passErr); err != nil {
			report.Message = err.Error()
		}
	case order.ID != n.order:
		report.Message = n.whyWaiting()
	case n.failure != "":
		report.Trial, report.Progress, report.Message = order.ID, rollout.Failed, n.failure
	case n.soakLeft() > 0:
		report.Trial, report.Progress, report.ClosesKubelet = order.ID, rollout.Trying, n.closesKubelet
	default:
		report.Trial, report.Progress, report.ClosesKubelet = order.ID, rollout.Soaked, n.closesKubelet
	}
	n.follower.Report(report)
}

func (n *rolloutNode) whyWaiting() string {
	reasons := []string{"it waits for the members of the zones"}
	for _, gap := range n.in.Gaps {
		reasons = append(reasons, gap.Detail)
	}
	return strings.Join(slices.Compact(reasons), "; ")
}

// withdraw undoes the trial as the daemon stops: in a pod, its timer ends with it.
func (n *rolloutNode) withdraw() {
	if n == nil || !n.onTrial() {
		return
	}
	if _, err := n.rollback(); err != nil {
		n.Logger.Error("the trial stays until its timer or the next daemon undoes it", "error", err)
	}
}
