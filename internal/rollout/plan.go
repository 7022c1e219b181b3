package rollout

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"portguard/internal/members/kube"
	"portguard/internal/wording"
)

// member is a node that follows a policy.
type member struct {
	*State
	// node is nil if the Node does not exist.
	node *kube.Node
	// hostsController is set where a connection from the controller would prove nothing.
	hostsController bool
}

func (m member) ready() bool { return m.node != nil && m.node.Ready }

// plan is one look at a policy and its nodes. It keeps nothing from the last, so any replica can make it.
type plan struct {
	*Policy
	members []member
	now     time.Time
	// kubeletsAnswer reports, for each node, whether its kubelet takes a new connection.
	kubeletsAnswer func([]member) []bool
}

// next returns the new status, and what to ask of which node. It never changes the phase and an Assignment at
// once: a phase is acted on only after it is stored.
func (p plan) next() (PolicyStatus, map[string]Assignment) {
	status, assign := p.Status, map[string]Assignment{}
	switch {
	case status.ObservedGeneration != p.Generation:
		status = adopt(p.Policy)
	case status.Phase != Progressing:
		for _, m := range p.members {
			// With no last good revision a node keeps what it has: it would otherwise be left open.
			assign[m.Name] = Assignment{Policy: p.Name, Revision: cmp.Or(status.LastGood.Name, p.kept(m))}
		}
	default:
		if done, err := p.advance(assign); err != nil {
			status.Phase, status.Message, assign = RolledBack, err.Error(), nil
		} else if done {
			status.Phase, status.LastGood, assign = Complete, status.Target, nil
		}
	}
	for _, m := range p.members {
		if want := assign[m.Name]; want == m.Spec {
			delete(assign, m.Name)
		}
	}
	p.summarise(&status)
	return status, assign
}

// kept returns the revision of this policy that a node has been told to keep.
func (p plan) kept(m member) string {
	if m.Spec.Policy != p.Name {
		return ""
	}
	return m.Spec.Revision
}

func (p plan) trialID() string { return fmt.Sprintf("%.8s-%d", p.UID, p.Generation) }

func (p plan) onTrial(m member) bool {
	target := p.Status.Target.Name
	return m.Spec.Trial != nil && m.Spec.Trial.ID == p.trialID() && (p.kept(m) != target || m.Status.Revision != target)
}

func (p plan) advance(assign map[string]Assignment) (done bool, err error) {
	var trying []member
	for _, m := range p.members {
		if p.onTrial(m) {
			trying = append(trying, m)
		} else if m.Spec.Trial == nil || m.Spec.Trial.ID != p.trialID() {
			assign[m.Name] = Assignment{Policy: p.Name, Revision: cmp.Or(p.kept(m), p.Status.LastGood.Name)}
		}
	}
	if len(trying) > 0 {
		return false, p.judge(trying, assign)
	}
	wave, err := p.nextWave()
	for i, answers := range p.kubeletsAnswer(wave) {
		m, pace := wave[i], p.Spec.Rollout
		assign[m.Name] = Assignment{p.Name, cmp.Or(p.kept(m), p.Status.LastGood.Name), &Trial{
			ID: p.trialID(), Revision: p.Status.Target.Name, Soak: pace.Soak, Force: pace.Force,
			Started: metav1.NewTime(p.now), Kubelet: m.node.Kubelet.String(), WasReady: m.ready(), KubeletAnswered: answers,
		}}
	}
	// A revision that no node has tried is not good.
	return len(wave) == 0 && slices.ContainsFunc(p.members, p.updated), err
}

func (p plan) updated(m member) bool { return p.kept(m) == p.Status.Target.Name }

// judge confirms the trials that have soaked, unless one of the wave has failed.
func (p plan) judge(trying []member, assign map[string]Assignment) error {
	var watched []member
	for _, m := range trying {
		if failure := p.failureOf(m); failure != "" {
			return fmt.Errorf("node %s %s", m.Name, failure)
		}
		if m.Status.Trial == p.trialID() && !p.updated(m) {
			if m.Spec.Trial.KubeletAnswered {
				watched = append(watched, m)
			}
			if m.Status.Progress == Soaked {
				assign[m.Name] = Assignment{p.Name, p.Status.Target.Name, m.Spec.Trial}
			}
		}
	}
	if i := slices.Index(p.kubeletsAnswer(watched), false); i >= 0 {
		return fmt.Errorf("node %s no longer answers the controller's new connections to its kubelet at %s", watched[i].Name, watched[i].node.Kubelet)
	}
	return nil
}

func (p plan) failureOf(m member) string {
	trial := m.Spec.Trial
	reported, age := m.Status.Trial == trial.ID, p.now.Sub(trial.Started.Time)
	switch {
	case reported && m.Status.Progress == Failed && !p.updated(m):
		return m.Status.Message
	case reported && m.Status.ClosesKubelet && m.hostsController && !slices.ContainsFunc(p.members, p.updated):
		return "no longer answers the control plane at its kubelet, going by its rules; the controller runs there, and so cannot dial it from outside"
	case m.node == nil:
		return "was deleted during its trial"
	case trial.WasReady && !m.node.Ready:
		return "is no longer Ready"
	case !reported && !p.updated(m) && age > trial.patience():
		return fmt.Sprintf("did not begin its trial within %s (%s)", trial.patience(), cmp.Or(m.Status.Message, "if it runs no portguard, delete its NodeGuardState"))
	case age > trial.patience()+trial.Limit() && p.updated(m):
		return fmt.Sprintf("did not keep the revision (%s)", cmp.Or(m.Status.Message, "it no longer reports"))
	case age > trial.patience()+trial.Limit():
		return "no longer reports"
	}
	return ""
}

// nextWave goes by who has the revision already: canaries, one wave, the control plane one at a time, and the other waves.
// A node that is not Ready could not show harm, so it waits until the revision is good; unless no node is, as before a CNI runs.
func (p plan) nextWave() ([]member, error) {
	var workers, controlPlane []member
	anyReady, updatedWorkers := slices.ContainsFunc(p.members, member.ready), 0
	for _, m := range p.members {
		switch {
		case m.node == nil || anyReady && !m.ready():
		case p.updated(m) && !m.node.ControlPlane:
			updatedWorkers++
		case p.updated(m):
		case m.node.ControlPlane:
			controlPlane = append(controlPlane, m)
		default:
			workers = append(workers, m)
		}
	}
	size := p.Spec.Rollout.waveSize(len(p.members))
	first, _ := p.Spec.Rollout.canaries(len(p.members)) // adopt has checked it.
	pending := workers[:min(len(workers), max(0, first.count-updatedWorkers))]
	if first.selector != nil {
		picked := func(m member) bool {
			return m.node != nil && (m.ready() || !anyReady) && !m.node.ControlPlane && first.selector.Matches(m.node.Labels)
		}
		first.count, pending = len(those(p.members, picked)), those(workers, picked)
		if first.count == 0 && len(workers)+len(controlPlane) > 0 {
			return nil, fmt.Errorf("spec.rollout.canary matches no worker that is Ready and follows this policy: %s", first.selector)
		}
	}
	switch {
	case len(pending) > 0:
		return pending[:min(len(pending), size)], nil
	case len(controlPlane) > 0 && (updatedWorkers > first.count || len(workers) == 0):
		return controlPlane[:1], nil
	}
	return workers[:min(len(workers), size)], nil
}

func those(members []member, keep func(member) bool) []member {
	return slices.DeleteFunc(slices.Clone(members), func(m member) bool { return !keep(m) })
}

// ConditionReady is true once every node that is Ready keeps the policy's present revision.
const ConditionReady = "Ready"

func (p plan) summarise(status *PolicyStatus) {
	status.Nodes, status.Updated = 0, 0
	var behind, trying, unwatched []string
	for _, m := range those(p.members, func(m member) bool { return m.node != nil }) {
		if status.Nodes++; m.Status.Revision == status.Target.Name {
			status.Updated++
		} else if m.ready() {
			behind = append(behind, strings.TrimSuffix(m.Name+": "+m.Status.Message, ": "))
		}
		if p.onTrial(m) {
			trying = append(trying, m.Name)
		}
		if m.Spec.Trial != nil && m.Spec.Trial.ID == p.trialID() && !m.Spec.Trial.KubeletAnswered {
			unwatched = append(unwatched, m.Name)
		}
	}
	some := func(names []string) string { return wording.Abridge(names, len(names), 3, "") }
	ready := metav1.Condition{Type: ConditionReady, Status: metav1.ConditionFalse, ObservedGeneration: p.Generation, Reason: string(status.Phase), Message: status.Message}
	switch {
	case status.Phase == RolledBack && status.LastGood.Name == "" && status.Updated > 0:
		ready.Message += "; there is no earlier revision, so the nodes that passed their trial keep this one"
	case status.Message != "":
	case status.Nodes == 0:
		ready.Reason, ready.Message = "NoNodes", "no daemon runs with --policy "+p.Name
	case status.Phase == Progressing && len(trying) > 0:
		ready.Message = "on trial: " + some(trying)
	case status.Phase == Progressing:
	case len(behind) > 0:
		ready.Reason, ready.Message = "NodesBehind", some(behind)
	default:
		ready.Status = metav1.ConditionTrue
	}
	if len(unwatched) > 0 && !slices.Contains(status.Warnings, warningUnwatched) {
		status.Warnings = append(slices.Clone(status.Warnings), warningUnwatched)
	}
	status.Conditions = slices.Clone(status.Conditions)
	meta.SetStatusCondition(&status.Conditions, ready)
}

const warningUnwatched = "the controller could not reach some kubelets even before their trial, so only those nodes' own checks and readiness were judged"
