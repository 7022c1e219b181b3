//go:build apiserver

package apiserver

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/rollout"
)

const (
	quickly = "soak: 500ms"
	// cutsTheKubelet is valid, and admits nobody in the rack.
	cutsTheKubelet = "rules: [{name: typo, ports: [10250], allow: [198.51.100.0/24]}]"
)

// The steps build on each other, as an operator's edits do.
func TestRollout(t *testing.T) {
	r := newRack(t)
	for _, step := range []struct {
		name string
		run  func(*rack)
	}{
		{"the file guards until the first revision", theFileGuardsAtFirst},
		{"the file's own text becomes the first revision", theFilesTextBecomesTheFirstRevision},
		{"a good change reaches every node", aGoodChangeReachesEveryNode},
		{"a mistake reaches no node", aMistakeReachesNoNode},
		{"closing the kubelet stops at the canary", closingTheKubeletStopsAtTheCanary},
		{"a live connection from a node is not cut", aLiveConnectionIsNotCut},
		{"an edit in mid-flight", anEditInMidFlight},
		{"the controller is killed in each phase", theControllerIsKilledInEachPhase},
		{"the canary dies", theCanaryDies},
		{"a new node, and deletion", aNewNodeAndDeletion},
	} {
		t.Log(step.name)
		step.run(r)
	}
}

func theFileGuardsAtFirst(r *rack) {
	for _, m := range r.machines {
		r.closes(m, kubeletPort)
		r.state(m, func(s rollout.State) bool { return s.Status.Policy == policyName })
	}
}

func theFilesTextBecomesTheFirstRevision(r *rack) {
	r.apply("", quickly)
	r.ends(rollout.Complete, "")
	for _, m := range r.machines {
		file, err := os.ReadFile(m.path("config.yaml"))
		labtest.Check(r.t, err, equal("the revision", policyNow(r.t).Status.LastGood.Text, string(file)))
		m.statusShows(`"policy": "NodeGuardPolicy/nodes"`)
	}
}

func aGoodChangeReachesEveryNode(r *rack) {
	// Only the policy names this selector, so the controller has to publish it first.
	r.apply(`zones: {servers: {fromNodes: `+controlPlaneRole+`}}, rules: [{name: a, ports: [9001], allow: [servers]}]`, quickly)
	_, err := kubectl("wait", "--for=condition=Ready", "--timeout=2m", "nodeguardpolicy/"+policyName)
	labtest.Check(r.t, err)
	table, err := kubectl("get", "ngp", "--no-headers")
	labtest.Check(r.t, err, equal("kubectl get", strings.Join(strings.Fields(table), " "), policyName+" "+policyNow(r.t).Status.Target.Name+" 3 3 True Complete"))
	for _, m := range r.machines {
		r.closes(m, kubeletPort, 9001)
		m.statusShows(`"inSync": true`)
		m.statusShows(`"policy": "NodeGuardPolicy/nodes"`)
	}
	labtest.Check(r.t, r.machines[2].Node.Reach("tcp", netip.AddrPortFrom(r.machines[0].Node.V4, 9001), lab.Patience))
}

func aMistakeReachesNoNode(r *rack) {
	before := r.reloads()
	if err := applyPolicy(r.t, "rules: [{name: a, ports: [70000], allow: []}]", ""); err == nil || !strings.Contains(err.Error(), "spec.policy.rules[0].ports") {
		r.t.Fatalf("the schema takes a port that is none: %v", err)
	}
	for keys, why := range map[string]string{
		"rules: [{name: a, ports: [9001], allow: [ndoes]}]": `"ndoes"`,
		"rulez: []":                         `"rulez"`,
		"zones: {z: {files: [/etc/hosts]}}": "cannot name a file",
	} {
		r.apply(keys, quickly)
		r.ends(rollout.Invalid, why)
	}
	r.closes(r.machines[0], 9001)
	labtest.Check(r.t, equal("reloads", r.reloads(), before))
}

func closingTheKubeletStopsAtTheCanary(r *rack) {
	canary, before := r.machines[0], r.reloads()
	r.apply(cutsTheKubelet, quickly)
	r.ends(rollout.RolledBack, `node worker-a refused the revision: rule "typo" would close the kubelet at `+canary.Node.V4.String())

	r.apply(cutsTheKubelet, quickly+", force: true")
	r.ends(rollout.RolledBack, "node worker-a no longer answers")
	labtest.Eventually(r.t, func() error { return control.Reach("tcp", netip.AddrPortFrom(canary.Node.V4, kubeletPort), dropWait) })
	r.closes(canary, kubeletPort, 9001)
	labtest.Check(r.t, equal("reloads elsewhere", r.reloads(), before))
}

func aLiveConnectionIsNotCut(r *rack) {
	peer := r.machines[2].Node
	conn, err := peer.DialContext(r.t.Context(), "tcp", netip.AddrPortFrom(r.machines[1].Node.V4, 9002).String())
	labtest.Check(r.t, err)
	defer conn.Close()
	// The canary has no such connection, and so has kept the revision by then.
	r.apply("rules: [{name: nobody, ports: [9002], allow: []}]", quickly)
	r.ends(rollout.RolledBack, `node worker-b refused the revision: rule "nobody" would cut a live connection from the node at `+peer.V4.String())
	labtest.Check(r.t, lab.Exchange(conn, lab.Patience))
	r.opens(r.machines[0], 9002)
	r.closes(r.machines[0], 9001)
}

func anEditInMidFlight(r *rack) {
	canary := r.machines[0]
	r.apply(closing(9003), "soak: 1h")
	r.closes(canary, 9003)
	r.state(canary, isTrying)
	canary.expect(2, "only the controller", "confirm")
	canary.expect(2, "only the controller", "apply", "--force")
	r.opens(r.machines[1], 9003)

	r.apply(closing(9004), quickly)
	r.ends(rollout.Complete, "")
	for _, m := range r.machines {
		r.closes(m, 9004)
		r.opens(m, 9001, 9003)
	}
}

func theControllerIsKilledInEachPhase(r *rack) {
	r.killController()
	r.apply(closing(9005), quickly)
	for last, done := "", false; !done; r.killController() {
		r.startController()
		labtest.Eventually(r.t, func() error {
			status := policyNow(r.t).Status
			now, trials := fmt.Sprint(status.Phase, status.Target.Name, status.Updated), 0
			for _, state := range read[struct{ Items []rollout.State }](r.t, statesPath).Items {
				if now += fmt.Sprint(state.Generation); isTrying(state) {
					trials++
				}
			}
			if status.Phase == rollout.RolledBack || trials > 1 {
				r.t.Fatalf("%d nodes are on trial, and the status is %+v", trials, status)
			}
			if now == last {
				return fmt.Errorf("the roll-out stands still: %+v", status)
			}
			done, last = strings.Contains(status.LastGood.Text, "9005") && status.Updated == status.Nodes, now
			return nil
		})
	}
	r.startController()
	for _, m := range r.machines {
		r.closes(m, 9005)
	}
}

func theCanaryDies(r *rack) {
	canary, before := r.machines[0], r.reloads()
	// With the controller away, the trial cannot be confirmed before the daemon is killed.
	labtest.Check(r.t, canary.daemon.Cmd.Process.Signal(syscall.SIGSTOP))
	r.apply(closing(9006), "soak: 1ms")
	r.state(canary, func(s rollout.State) bool { return s.Spec.Trial != nil && s.Spec.Trial.Revision != s.Spec.Revision })
	r.killController()
	labtest.Check(r.t, canary.daemon.Cmd.Process.Signal(syscall.SIGCONT))
	r.state(canary, isTrying)
	_ = canary.daemon.Stop(syscall.SIGKILL)
	r.closes(canary, 9006)
	patch(r.t, nodesPath+"/"+canary.name+"/status", `{status: {conditions: [{type: Ready, status: Unknown}]}}`)

	r.startController()
	r.ends(rollout.RolledBack, "node worker-a is no longer Ready")
	// Its timer undoes the trial with no daemon and no API, which takes up to one lab.Patience.
	_ = lab.Await(func() error { return r.outsider.Reach("tcp", netip.AddrPortFrom(canary.Node.V4, 9006), dropWait) })
	r.opens(canary, 9006)
	r.closes(canary, 9005)
	labtest.Check(r.t, equal("reloads elsewhere", r.reloads(), before), heartbeat(canary.name, 1))
	canary.start()
}

func aNewNodeAndDeletion(r *rack) {
	joiner := r.add("worker-c")
	r.closes(joiner, 9005)
	r.opens(joiner, 9006)

	remove(r.t, policiesPath, policyName)
	joiner.stop()
	remove(r.t, statesPath, joiner.name)
	joiner.start()
	joiner.statusShows("has no revision for this node")
	for _, m := range r.machines {
		r.closes(m, 9005)
	}
}
