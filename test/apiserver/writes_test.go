//go:build apiserver

package apiserver

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
)

const (
	startupTaint = "portguard/not-ready"
	thisNodePath = nodesPath + "/" + thisNode
)

func allowWrites(t *testing.T) {
	grant(t, "system:serviceaccount:kube-system:"+directAccount, "writes", `[
  {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}, {apiGroups: [""], resources: [events], verbs: [create]}]`)
	t.Cleanup(func() { must(t, http.MethodDelete, eventsPath, nil) })
}

func createTaintedNode(t *testing.T) {
	n := node(thisNode, "10.0.0.5")
	n.Spec.Taints = []corev1.Taint{
		{Key: startupTaint, Effect: corev1.TaintEffectNoSchedule},
		{Key: "other", Effect: corev1.TaintEffectNoSchedule},
		{Key: startupTaint, Effect: corev1.TaintEffectNoExecute},
	}
	create(t, nodesPath, n)
	labtest.Check(t, heartbeat(thisNode, 0))
}

// written sums up this node's conditions, taints and Events.
func written(t *testing.T) string {
	var words []string
	n := read[corev1.Node](t, thisNodePath)
	for _, condition := range n.Status.Conditions {
		words = append(words, fmt.Sprintf("%s=%s", condition.Type, condition.Status))
	}
	slices.Sort(words)
	for _, taint := range n.Spec.Taints {
		words = append(words, "taint:"+taint.Key)
	}
	for _, event := range read[corev1.EventList](t, eventsPath+"?fieldSelector=involvedObject.name="+thisNode).Items {
		words = append(words, "event:"+event.Reason)
	}
	return strings.Join(words, " ")
}

func TestWritesAreOptInAndRetried(t *testing.T) {
	const tainted = "taint:" + startupTaint + " taint:other taint:" + startupTaint
	becomes := func(want string) {
		t.Helper()
		labtest.Eventually(t, func() error { return equal("the Node", written(t), want) })
	}
	createTaintedNode(t)
	f := follow(t, kube.Options{NodeCondition: true, Events: true, LiftTaint: startupTaint + "=true:NoSchedule"})
	f.Report("", "waiting for \"pods\"\n")
	f.says(kube.NoteWrite, "cannot set the Node condition", "ClusterRole")
	f.says(kube.NoteWrite, "cannot record an Event")
	becomes("Ready=True " + tainted)

	allowWrites(t)
	follow(t, kube.Options{}).synced().Report(policy.Enforce, "") // may write, but was not asked to
	becomes("PortguardReady=False Ready=True " + tainted + " event:PortguardNotReady")
	f.saysNothing()

	const ready = "PortguardReady=True Ready=True taint:other event:PortguardNotReady event:PortguardReady"
	f.Report(policy.Enforce, "")
	becomes(ready)
	version := read[corev1.Node](t, thisNodePath).ResourceVersion
	f.Report(policy.Enforce, "")
	time.Sleep(2 * time.Second) // longer than the pause between writes
	labtest.Check(t, equal("version after the same report", read[corev1.Node](t, thisNodePath).ResourceVersion, version))

	patch(t, thisNodePath+"/status", `{status: {conditions: [{type: Ready, status: "True"}]}}`)
	becomes(ready)
}

func TestLiftingATaintKeepsThoseOfOtherWriters(t *testing.T) {
	allowWrites(t)
	createTaintedNode(t)
	way := newLine(unlimited)
	f := follow(t, kube.Options{LiftTaint: startupTaint, Dial: way.dial}).synced()

	// The follower's patch leaves while it cannot hear of the other writer's.
	time.Sleep(time.Second) // the pause after its first look at the Node
	way.deaf.Lock()
	_, err := api.Request(context.Background(), http.MethodPatch, thisNodePath, "application/json-patch+json",
		[]byte(`[{"op": "add", "path": "/spec/taints/0", "value": {"key": "late", "effect": "NoSchedule"}}]`))
	f.Report(policy.Enforce, "")
	time.Sleep(500 * time.Millisecond)
	way.deaf.Unlock()
	labtest.Check(t, err)

	labtest.Eventually(t, func() error { return equal("the Node", written(t), "Ready=True taint:late taint:other") })
	f.saysNothing()
}

// The account may see its own Node and nothing else, so any other request would be a gap.
func TestTheConditionTellsTheModeEvenWithKubernetesOff(t *testing.T) {
	createTaintedNode(t)
	grant(t, "own-node", "own-node", `[{apiGroups: [""], resources: [nodes, nodes/status], resourceNames: [`+thisNode+`], verbs: [list, watch, patch]}]`)
	kubeconfig, err := api.Kubeconfig("own-node")
	labtest.Check(t, err)
	m := newMachine(t)
	setMode := func(mode string) {
		m.writePolicy("{version: 1, mode: " + mode + ", profiles: [kubernetes], zones: {cluster: [10.0.0.0/24]}}")
	}
	setMode("enforce")
	m.start("--kubeconfig", kubeconfig, "--node-condition", "--lift-taint", startupTaint)
	for _, step := range []struct{ mode, want string }{
		{"enforce", "True PortguardReady"}, {"audit", "True PortguardAuditing"}, {"disabled", "False PortguardDisabled"},
	} {
		setMode(step.mode)
		labtest.Eventually(t, func() error {
			var got string
			for _, condition := range read[corev1.Node](t, thisNodePath).Status.Conditions {
				if condition.Type == kube.ConditionType {
					got = fmt.Sprint(condition.Status, " ", condition.Reason)
				}
			}
			return equal("the condition", got, step.want)
		})
		m.hasGap(kube.NoteAPI, false)
	}
	labtest.Eventually(t, func() error { return equal("the Node", written(t), "PortguardReady=False Ready=True taint:other") })
}
