package kube

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/client-go/rest"

	"portguard/internal/members"
	"portguard/internal/policy"
)

// ConditionType is the type of the Node condition that Options.NodeCondition keeps.
const ConditionType corev1.NodeConditionType = "PortguardReady"

// Report gives the mode of the policy that the kernel holds or, with no mode, the reason why the node is not ready.
// It never blocks. The writes that Options asks for follow, and are tried until they succeed or a later report replaces them.
func (c *Cluster) Report(mode policy.Mode, reason string) {
	const maxMessage = 250 // in characters; an Event holds 1,024 bytes
	next := report{mode: mode, message: fmt.Sprintf("%.*s", maxMessage, strings.ToValidUTF8(reason, "?")), at: time.Now()}
	switch { // a patch cannot empty a message
	case reason != "":
	case mode == policy.Enforce:
		next.message = "the policy was read back from the kernel"
	case mode == policy.Audit:
		next.message = "the policy is in audit mode, so no port is closed"
	case mode == policy.Disabled:
		next.message = "the mode is disabled, so no port is closed"
	default:
		next.message = "the node is not guarded yet"
	}
	r := c.reporter
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.latest.at.IsZero() || r.latest.mode != next.mode || r.latest.message != next.message {
		r.latest = next
		r.wake.Raise()
	}
}

type report struct {
	mode    policy.Mode // empty while the node is not ready
	message string
	at      time.Time
}

// terms returns the report in the API's words.
func (r report) terms() (status corev1.ConditionStatus, reason, eventType string) {
	switch r.mode {
	case policy.Enforce:
		return corev1.ConditionTrue, "PortguardReady", corev1.EventTypeNormal
	case policy.Audit:
		return corev1.ConditionTrue, "PortguardAuditing", corev1.EventTypeNormal
	case policy.Disabled:
		return corev1.ConditionFalse, "PortguardDisabled", corev1.EventTypeWarning
	}
	return corev1.ConditionFalse, "PortguardNotReady", corev1.EventTypeWarning
}

// reporter makes the opt-in writes. It compares the latest report with the Node as last
// seen, so it also puts back what another writer undoes.
type reporter struct {
	cluster *Cluster
	writes  []write
	taint   string
	wake    members.Signal
	told    time.Time // of the last report that became an Event

	mu     sync.Mutex
	latest report
	node   *corev1.Node
}

type write struct {
	what string
	do   func(ctx context.Context, client *rest.RESTClient, node *corev1.Node, latest report) error
}

func newReporter(c *Cluster, options Options) (*reporter, error) {
	r := &reporter{cluster: c, wake: members.NewSignal()}
	// The taint goes first: its patch is for the Node as it was seen, which the condition changes.
	if options.LiftTaint != "" {
		r.taint = strings.TrimSpace(options.LiftTaint)
		if end := strings.IndexAny(r.taint, "=:"); end >= 0 { // KEY=VALUE:EFFECT, as the kubelet takes it
			r.taint = r.taint[:end]
		}
		if mistakes := validation.IsQualifiedName(r.taint); len(mistakes) > 0 {
			return nil, fmt.Errorf("--lift-taint %q is not a taint's key: %s", options.LiftTaint, mistakes[0])
		}
		r.writes = append(r.writes, write{"lift the taint", r.liftTaint})
	}
	if options.NodeCondition {
		r.writes = append(r.writes, write{"set the Node condition", setCondition})
	}
	if options.Events {
		r.writes = append(r.writes, write{"record an Event", r.recordEvent})
	}
	return r, nil
}

// observe takes the latest version of this machine's Node.
func (r *reporter) observe(node *corev1.Node) {
	if len(r.writes) == 0 {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.node = node.DeepCopy() // node may point into a page of a list
	r.wake.Raise()
}

func (r *reporter) run(ctx context.Context) {
	const pause = time.Second // also bounds a fight with another writer
	backoff := retries
	for r.wake.Wait(ctx) {
		if r.writeAll(ctx) {
			backoff = retries
			sleep(ctx, pause)
			continue
		}
		sleep(ctx, max(pause, backoff.Step()))
		r.wake.Raise()
	}
}

// writeAll tries every write, so that one that is forbidden holds up no other.
func (r *reporter) writeAll(ctx context.Context) (done bool) {
	r.mu.Lock()
	node, latest := r.node, r.latest
	r.mu.Unlock()
	if node == nil || latest.at.IsZero() {
		return true
	}
	client, err := r.cluster.api.client()
	if err != nil {
		return false
	}
	done = true
	for _, w := range r.writes {
		err := w.do(ctx, client, node, latest)
		switch {
		case err == nil:
			r.cluster.problems.clear(w.what)
		case !isReported(err) && !errors.Is(err, errRaced):
			r.cluster.problems.set(w.what, NoteWrite, "cannot %s: %s", w.what, withAdvice(err))
		}
		done = done && err == nil
	}
	return done
}

// setCondition merges by the condition's type, which leaves the kubelet's conditions alone.
func setCondition(ctx context.Context, client *rest.RESTClient, node *corev1.Node, latest report) error {
	status, reason, _ := latest.terms()
	want := corev1.NodeCondition{
		Type: ConditionType, Status: status, Reason: reason, Message: latest.message,
		LastHeartbeatTime: metav1.Now(), LastTransitionTime: metav1.NewTime(latest.at),
	}
	for _, have := range node.Status.Conditions {
		if have.Type != ConditionType || have.Status != status {
			continue
		}
		if have.Reason == want.Reason && have.Message == want.Message {
			return nil
		}
		want.LastTransitionTime = have.LastTransitionTime
	}
	patch := map[string]any{"status": map[string]any{"conditions": []any{want}}}
	return send(ctx, client.Patch(types.StrategicMergePatchType).AbsPath(nodeResource.path(""), node.Name, "status"), patch)
}

// errRaced means that another writer came first. The watch brings its change, and the write is tried again.
var errRaced = errors.New("the Node has changed")

// liftTaint patches the version of the Node that was seen, and no other: taints are one list with no merge key.
func (r *reporter) liftTaint(ctx context.Context, client *rest.RESTClient, node *corev1.Node, latest report) error {
	kept := slices.DeleteFunc(slices.Clone(node.Spec.Taints), func(t corev1.Taint) bool { return t.Key == r.taint })
	if latest.mode == "" || len(kept) == len(node.Spec.Taints) {
		return nil
	}
	patch := map[string]any{"metadata": map[string]any{"resourceVersion": node.ResourceVersion}, "spec": map[string]any{"taints": kept}}
	err := send(ctx, client.Patch(types.MergePatchType).AbsPath(nodeResource.path(""), node.Name), patch)
	if apierrors.IsConflict(err) {
		return errRaced
	}
	return err
}

// recordEvent names the Event after the report, so that a retry cannot record it twice.
func (r *reporter) recordEvent(ctx context.Context, client *rest.RESTClient, node *corev1.Node, latest report) error {
	if r.told.Equal(latest.at) {
		return nil
	}
	_, reason, eventType := latest.terms()
	at := metav1.NewTime(latest.at)
	event := corev1.Event{
		TypeMeta:       metav1.TypeMeta{APIVersion: "v1", Kind: "Event"},
		ObjectMeta:     metav1.ObjectMeta{Name: fmt.Sprintf("portguard.%s.%x", node.UID, at.UnixNano())},
		InvolvedObject: corev1.ObjectReference{Kind: "Node", Name: node.Name, UID: types.UID(node.Name)}, // as the kubelet's, which kubectl describe finds
		Source:         corev1.EventSource{Component: "portguard", Host: node.Name},
		Type:           eventType, Reason: reason, Message: latest.message,
		FirstTimestamp: at, LastTimestamp: at, Count: 1,
	}
	err := send(ctx, client.Post().AbsPath("/api/v1/namespaces/default/events").SetHeader("Content-Type", "application/json"), event)
	if err != nil && !apierrors.IsAlreadyExists(err) {
		return err
	}
	r.told = latest.at
	return nil
}

func send(ctx context.Context, request *rest.Request, body any) error {
	text, err := json.Marshal(body)
	if err != nil {
		return err
	}
	return request.Body(text).Timeout(requestTimeout).Do(ctx).Error()
}
