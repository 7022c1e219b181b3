package agent

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"portguard/internal/inventory"
	"portguard/internal/members"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

// intent says how far the operator stands behind a change.
type intent int

const (
	// upkeep is no new word: the same request with other members, a repair, a boot, or the end of a trial.
	upkeep intent = iota
	// untouched is a daemon's file that is older than the policy that it would replace.
	untouched
	// edited is a daemon's file that is the operator's latest word.
	edited
	commanded
	forced
)

// change is a policy on its way into the kernel.
type change struct {
	next   *state.Revision
	intent intent
	// base is the revision that upkeep started from.
	base *state.Revision
	// sshConnection is the variable of that name, which finds the operator's connection on any port.
	sshConnection string
	// waitsFor holds, between the attempts at a daemon's file, the SSH peers that keep it held.
	waitsFor *[]netip.Addr
}

// heldError says why a change waits. The old policy stays.
type heldError string

func (e heldError) Error() string { return "the change is held: " + string(e) }

func held(format string, args ...any) error { return heldError(fmt.Sprintf(format, args...)) }

func isHeld(err error) bool {
	_, ok := errors.AsType[heldError](err)
	return ok
}

// check holds a change that would open a port without the operator's word, or cut the operator off.
func (r *reconciler) check(c change) (warnings []string, err error) {
	if c.intent != forced {
		if err := r.checkOpens(c); err != nil {
			return nil, err
		}
	}
	if c.intent == upkeep || c.next.Disabled() {
		return nil, nil
	}
	// A daemon waits for an interface that has yet to come.
	checkHost := r.host.CheckVia
	if c.intent >= commanded {
		checkHost = r.host.Check
	}
	if err := checkHost(c.next.Ruleset); err != nil {
		return nil, err
	}
	return r.checkSSH(c)
}

func (r *reconciler) checkOpens(c change) error {
	inKernel := r.unknown != nil && c.next.HasDigest(r.unknown.Digest)
	if r.unknown != nil && !inKernel {
		if err := r.checkAgainstUnknown(c); err != nil {
			return err
		}
	}
	if c.intent == upkeep {
		return lacksMembers(c.next, c.base)
	}
	if c.intent < commanded && r.unconfirmed(&c.next.Request) {
		return r.errUnconfirmed(&c.next.Request)
	}
	if inKernel {
		return nil
	}
	// The last good policy counts even while the kernel does not hold it: the next boot would.
	if err := lacksMembers(c.next, r.enforced, r.Good); err != nil || c.intent != untouched || r.Good == nil {
		return err
	}
	if opened := policy.Opened(r.refreshed(r.Good).Ruleset, c.next.Ruleset); len(opened) > 0 {
		return held("%s would open %s, and has not been written since %s was applied; "+
			"put that policy in it, or to enforce it as it is, %s", c.next.Origin(), portsOf(opened), withFlags(&r.Good.Request), sayAgain)
	}
	return nil
}

func withFlags(request *config.Request) string {
	if request.Overrides == (config.Overrides{}) {
		return request.Origin()
	}
	return request.Origin() + " with " + request.Overrides.String()
}

const sayAgain = "write it again or reload the daemon (SIGHUP)"

// checkAgainstUnknown is for state that was lost or not saved in time. The kernel shows only a digest,
// so there is no telling what a change would open.
func (r *reconciler) checkAgainstUnknown(c change) error {
	const kept = "the kernel holds a policy that is not the saved one, and it is left as it is"
	rs := c.next.Ruleset
	switch {
	case rs.WantsMembers():
		return held("%s: rules that it may be enforcing would only audit; %s", kept, wayOut(rs))
	case !c.next.Unanswered.IsZero():
		return held("%s: it may be dropping more, since %s; %s", kept, missingAnswer(c.next.Unanswered), awaitOrForce)
	case c.intent == upkeep:
		return held("%s, since the saved one is older and could open ports; apply a policy, or use `portguard restore --force`", kept)
	case c.intent != untouched:
	// A node that joined is reason enough for another digest, and a daemon that stood still would cut the next one off.
	case !c.next.Policy.TakesFacts() || r.in.Incomplete || len(c.next.Facts.Unfetched(c.next.Policy)) > 0 || r.in.Fetching || rs.Mode != policy.Enforce:
		return held("%s, since %s may be older and could open ports; to enforce that file, %s", kept, c.next.Origin(), sayAgain)
	}
	return nil
}

// lacksMembers holds a revision that would let in, for want of an answer, what an earlier one drops.
func lacksMembers(next *state.Revision, earlier ...*state.Revision) error {
	for _, before := range earlier {
		if before == nil || before.Digest == next.Digest {
			continue
		}
		if err := cmp.Or(wouldAudit(before, next), wouldUnblock(before, next), wouldLoseAddresses(before, next)); err != nil {
			return err
		}
	}
	return nil
}

func wouldAudit(before, next *state.Revision) error {
	if !next.Ruleset.WantsMembers() {
		return nil
	}
	opened := slices.DeleteFunc(policy.Opened(before.Ruleset, next.Ruleset), func(o policy.Opening) bool {
		return o.After == nil || o.After.AuditReason == ""
	})
	if len(opened) == 0 {
		return nil
	}
	return held("it would open %s, where rules would only audit because %s; %s", portsOf(opened), opened[0].After.AuditReason, wayOut(next.Ruleset))
}

const awaitOrForce = "wait for the answer, or go ahead with `portguard apply --force`"

// wouldUnblock leaves aside the feeds that were missing before too: nobody is lost for want of those.
func wouldUnblock(before, next *state.Revision) error {
	missing := maps.Clone(next.Unanswered.BlockFeeds)
	maps.DeleteFunc(missing, func(key, _ string) bool { return before.Unanswered.BlockFeeds[key] != "" })
	isBlock := func(o policy.Opening) bool { return o.Before != nil && o.Before == before.Ruleset.Block }
	if len(missing) == 0 || !slices.ContainsFunc(policy.Opened(before.Ruleset, next.Ruleset), isBlock) {
		return nil
	}
	return held("it would let in sources that are blocked now, while %s; %s", missingAnswer(state.Unanswered{BlockFeeds: missing}), awaitOrForce)
}

func wouldLoseAddresses(before, next *state.Revision) error {
	if !next.Unanswered.LoadBalancers || before.Unanswered.LoadBalancers || before.Ruleset.Mode != policy.Enforce {
		return nil
	}
	for lost := range before.Ruleset.Addresses.Without(next.Ruleset.Addresses).Ranges() {
		return held("it would open every port of %s, while %s; %s", lost, missingAnswer(state.Unanswered{LoadBalancers: true}), awaitOrForce)
	}
	return nil
}

func missingAnswer(u state.Unanswered) string {
	if u.LoadBalancers {
		return "Kubernetes has not listed the Services"
	}
	return "`block` has no copy of " + slices.Min(slices.Collect(maps.Values(u.BlockFeeds)))
}

// wayOut gives each piece of advice once, though several zones wait for the same thing.
func wayOut(rs *policy.Ruleset) string {
	var ways []string
	for _, waiting := range rs.Waiting {
		_, advice, _ := strings.Cut(waiting, ": ")
		if advice == "" || !slices.ContainsFunc(ways, func(way string) bool { return strings.HasSuffix(way, advice) }) {
			ways = append(ways, waiting)
		}
	}
	return strings.Join(append(ways, "or go ahead with `portguard apply --force`"), "; ")
}

func portsOf(opened []policy.Opening) string {
	const most = 12
	var ports []string
	for _, opening := range opened {
		for _, text := range opening.Ports.Texts() {
			if !slices.Contains(ports, text) {
				ports = append(ports, text)
			}
		}
	}
	if len(ports) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(ports[:most], ", "), len(ports)-most)
	}
	return strings.Join(ports, ", ")
}

func (r *reconciler) checkSSH(c change) (warnings []string, err error) {
	// What the present policy cuts is not this change's doing, and nor is a member that the cluster revokes.
	var before *policy.Ruleset
	switch {
	case r.unknown != nil && c.next.HasDigest(r.unknown.Digest):
		return nil, nil
	case r.enforced != nil && r.enforced == r.current():
		before = r.refreshed(r.enforced).Ruleset
	case r.enforced != nil:
		before = r.enforced.Ruleset
	}
	cuts, _, err := r.cuts(before, c.next.Ruleset, r.host, c.sshConnection)
	if err != nil {
		return []string{fmt.Sprintf("SSH connections were not checked: %v", err)}, nil
	}
	cuts = slices.DeleteFunc(cuts, func(cut inventory.Cut) bool { return !cut.SSH })
	if c.waitsFor != nil {
		cuts, *c.waitsFor = stillConnected(cuts, *c.waitsFor)
	}
	switch {
	case len(cuts) == 0:
		return nil, nil
	case c.intent == forced:
		return []string{fmt.Sprintf("rule %q cuts the SSH connection from %s", cuts[0].Rule, cuts[0].Peer.Addr())}, nil
	}
	return nil, held("rule %q would cut the SSH connection from %s to %s; %s, "+
		"or use `portguard apply --force` (with --confirm-within 60s to have a way back)", cuts[0].Rule, cuts[0].Peer.Addr(), cuts[0].Port, cuts[0].Remedy())
}

// stillConnected leaves out the peers that came after a hold began: scanners that overlap would keep the port open for ever.
func stillConnected(cuts []inventory.Cut, earlier []netip.Addr) (kept []inventory.Cut, peers []netip.Addr) {
	for _, cut := range cuts {
		if earlier == nil || slices.Contains(earlier, cut.Peer.Addr()) {
			kept, peers = append(kept, cut), append(peers, cut.Peer.Addr())
		}
	}
	return kept, peers
}

// intentOf tells whether the daemon's file is the operator's latest word.
func (r *reconciler) intentOf(file *members.File) intent {
	request := file.Request
	// These flags were typed to start this very daemon.
	byFlag := request.Path == "" || request.Overrides.Mode == policy.Audit
	var latest bool
	switch good := r.Good; {
	case file.Renewed || byFlag:
		latest = true
	case r.unknown != nil:
		latest = !r.unknown.LoadedAt.IsZero() && file.Written.After(r.unknown.LoadedAt)
	case good == nil || good.Applied.IsZero() || file.Written.After(good.Applied):
		latest = true
	case good.Text.Same(request.Text) && maps.EqualFunc(good.Files, request.Files, func(_, _ config.Blob) bool { return true }):
		// Whichever copy or link was applied, only what its zone files hold has changed since.
		latest = good.Overrides == request.Overrides
	case good.Path == request.Path:
		// A copy that was moved into place can have kept its old time.
		latest = file.Touched.After(good.Applied)
	}
	if latest {
		return edited
	}
	return untouched
}
