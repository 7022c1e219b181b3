//go:build apiserver

package apiserver

import (
	"net/http"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

const onThisNode, onMember = "nodeName: " + thisNode, "nodeName: member"

func TestAPodThatTheFileLeavesOutIsReported(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
	f := follow(t, kube.Options{Needs: needing(t, "zones: {pods: [172.16.9.0/24]}")}).synced()
	runPod(t, "inside", "{}", onThisNode, "10.244.1.7")
	runPod(t, "on-the-host", "{}", onThisNode+", hostNetwork: true", "10.0.0.5")
	runPod(t, "stray", "{}", onThisNode, "172.16.3.7")
	finishPod(t, runPod(t, "finished", "{}", onThisNode, "172.16.1.1"))
	f.says(kube.NotePodsOutside, "pods: default/stray (172.16.3.7); such", `zones: {pods: ["172.16.3.0/24"]}`)
	f.has(policy.ZonePods, "10.244.1.0/24")
	f.gets(podAddresses, "172.16.3.7")

	f.SetNeeds(needing(t, "zones: {pods: [172.16.3.0/24]}"))
	f.saysNothing()
}

// As under kOps with the VPC CNI, whose Nodes get ranges that nothing uses. The pod is on another node.
func TestAPodOutsideTheRangesIsAMemberOnEveryNode(t *testing.T) {
	m := newMachine(t)
	create(t, nodesPath, node(thisNode, append(addresses(m.Node), "100.96.1.0/24")...))
	create(t, nodesPath, node("member", append(addresses(m.Member), "100.96.2.0/24")...))
	first := runPod(t, "before-the-start", "{}", onMember, addresses(m.Pod)...)
	m.start()
	m.becomesReady()
	m.drops(m.Outsider, kubeletPort)
	m.admits(m.Pod, kubeletPort)

	finishPod(t, first)
	m.drops(m.Pod, kubeletPort)
	runPod(t, "once-enforced", "{}", onMember, addresses(m.Pod)...)
	m.admits(m.Pod, kubeletPort)
}

func TestPodsThatAClusterEntryLeavesOutAreNamed(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5"))
	runPod(t, "covered", "{}", onThisNode, "10.9.0.7")
	runPod(t, "left-out", "{}", onThisNode, "10.64.0.7")
	f := follow(t, kube.Options{Needs: needing(t, "zones: {cluster: [10.9.0.0/24]}")}).synced()
	f.says(kube.NotePodsOutside, "pods: default/left-out (10.64.0.7); such")
}

func TestGoingWithoutPodsIsNoOutage(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
	f := follow(t, kube.Options{Kubeconfig: kubeconfigOf(t, tokenThatReads(t, "no-pods", ""))}).synced()
	f.has(policy.ZonePods, "10.244.1.0/24")
	f.says(kube.NotePodsUnread, "zones.pods")
	labtest.Check(t, equal("gaps", len(f.Notes()), 1))
	needs := needing(t, "zones: {pods: [10.244.0.0/16]}")
	f.SetNeeds(needs)
	f.saysNothing()

	needs.FromPods = []policy.PodSelector{{Pods: "app=prometheus"}}
	f.SetNeeds(needs)
	f.says(kube.NotePodsUnread, "grant list and watch on both")
	f.doesNotKnow(needs.FromPods[0].String())
}

func TestPodsAreMembersBySelector(t *testing.T) {
	selector := policy.PodSelector{Namespaces: "team=monitoring", Pods: "app=prometheus"}
	text := selector.String()
	for _, source := range []kube.Source{kube.Direct, kube.Published} {
		t.Run(string(source), func(t *testing.T) {
			create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
			create(t, nodesPath, node("member", "10.0.0.6", "fd00::6", "10.244.2.0/24", "fd00:244:0:2::/64"))
			label := func(value string) { patch(t, namespacesPath+"/kube-public", `{metadata: {labels: {team: `+value+`}}}`) }
			label("monitoring")
			if source == kube.Published {
				startController(t, policyFile(t, `zones: {scrapers: {fromPods: {namespaces: team=monitoring, pods: app=prometheus}}}`))
			}
			f := follow(t, kube.Options{Members: source, Needs: kube.Needs{Selectors: publication.Selectors{FromPods: []policy.PodSelector{selector}}}}).synced()
			f.has(text)
			f.has(hostsOf + text)

			runPod(t, "in-another-namespace", "{app: prometheus}", onThisNode, "10.244.1.1")
			runPod(t, "kube-public/another-app", "{app: web}", onThisNode, "10.244.1.2")
			runPod(t, "kube-public/no-address-yet", "{app: prometheus}", onThisNode)
			first := runPod(t, "kube-public/first", "{app: prometheus}", onMember, "10.244.2.7", "fd00:244:0:2::7")
			f.gets(text, "10.244.2.7", "fd00:244:0:2::7")
			f.has(hostsOf+text, "10.0.0.6", "fd00::6")
			onHost := runPod(t, "kube-public/on-the-host", "{app: prometheus}", onThisNode+", hostNetwork: true", "10.0.0.5")
			f.gets(hostsOf+text, "10.0.0.5", "10.0.0.6", "fd00::6")
			f.has(text, "10.244.2.7", "fd00:244:0:2::7")

			label("other")
			f.gets(hostsOf + text)
			label("monitoring")
			f.gets(text, "10.244.2.7", "fd00:244:0:2::7")

			finishPod(t, first)
			f.gets(text)
			f.gets(hostsOf+text, "10.0.0.5")
			must(t, http.MethodDelete, onHost+"?gracePeriodSeconds=0", nil)
			f.gets(hostsOf + text)
			f.saysNothing()
		})
	}
}
