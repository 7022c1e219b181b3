package uninstall

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
)

const (
	guarding = `"containers": [{"args": ["run"]}]`
	cleaning = `"containers": [{"args": ["uninstall", "node"]}]`
	ready    = `"conditions": [{"type": "Ready", "status": "True"}]`
	onB      = `"nodeName": "b", `
	forB     = `"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution":
		{"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "values": ["b"]}]}]}}}, `
)

func pod(t *testing.T, metadata, spec, status string) (p corev1.Pod) {
	t.Helper()
	if err := json.Unmarshal(fmt.Appendf(nil, `{"metadata": {%s}, "spec": {%s}, "status": {%s}}`, metadata, spec, status), &p); err != nil {
		t.Fatal(err)
	}
	return p
}

// finished is a DaemonSet whose counts say that all of its nodes are done.
func finished(nodes int32) *appsv1.DaemonSet {
	return &appsv1.DaemonSet{Status: appsv1.DaemonSetStatus{DesiredNumberScheduled: nodes, UpdatedNumberScheduled: nodes, NumberReady: nodes}}
}

func TestANodeThatHasNotConfirmedIsNamedWithTheReason(t *testing.T) {
	clean := pod(t, "", `"nodeName": "a", `+cleaning, ready)
	first := []corev1.Pod{clean, pod(t, "", onB+guarding, ready)}
	for want, others := range map[string][]corev1.Pod{
		"still guards":        {first[1]},
		"has not stopped":     {pod(t, `"deletionTimestamp": "2026-01-01T00:00:00Z"`, onB+guarding, ready)},
		"cannot be scheduled": {pod(t, "", forB+cleaning, "")},
		"has not started pod": {pod(t, "", onB+cleaning, "")},
		"ErrImagePull":        {pod(t, "", onB+cleaning, `"containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}]`)},
		"failed: held by 7":   {pod(t, "", onB+cleaning, `"containerStatuses": [{"lastState": {"terminated": {"message": "held\nby 7\n"}}}]`)},
		"is not Ready":        {pod(t, "", onB+cleaning, `"containerStatuses": [{"state": {"running": {}}}]`)},
		"has no pod":          nil,
	} {
		got := judge(finished(2), first, append(others, clean))
		if got.Done || got.Clean != 1 || got.Nodes != 2 || len(got.Unconfirmed) != 1 || !strings.Contains(got.Unconfirmed["b"], want) {
			t.Errorf("got %+v, want b named with %q", got, want)
		}
	}
}

func TestDoneNeedsEveryNodeThatIsStillThere(t *testing.T) {
	clean := []corev1.Pod{pod(t, "", `"nodeName": "a", `+cleaning, ready)}
	both := append([]corev1.Pod{pod(t, "", onB+guarding, ready)}, clean...)
	if got := judge(finished(1), both, clean); !got.Done || len(got.Unconfirmed) > 0 {
		t.Errorf("after b was deleted: %+v", got)
	}
	if got := judge(finished(1), both, both); got.Done {
		t.Errorf("with a guard on b that the DaemonSet does not count: %+v", got)
	}
	stale := finished(0)
	stale.Generation = 1
	if got := judge(stale, nil, nil); got.Done {
		t.Errorf("before the controller has seen the change: %+v", got)
	}
}
