//go:build apiserver

package apiserver

import (
	"fmt"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/test/apiserver/controlplane"
)

const controlPlaneRole = "node-role.kubernetes.io/control-plane"

func TestZonesOfADualStackMultiHomedCluster(t *testing.T) {
	self := labelled(node(thisNode, "10.0.0.5", "10.1.0.5", "fd00::5", "10.244.1.0/24", "fd00:244:0:1::/64"), "role", "storage")
	self.Status.Addresses = append(self.Status.Addresses,
		corev1.NodeAddress{Type: corev1.NodeExternalIP, Address: "198.51.100.5"},
		corev1.NodeAddress{Type: corev1.NodeHostName, Address: "198.51.100.99"})
	create(t, nodesPath, self)
	create(t, nodesPath, labelled(node("new-role", "10.0.0.2"), controlPlaneRole, ""))
	create(t, nodesPath, labelled(node("old-role", "10.0.0.3"), "node-role.kubernetes.io/master", "true"))
	create(t, nodesPath, `{metadata: {name: no-status-yet, annotations: {alpha.kubernetes.io/provided-node-ip: "10.0.0.7,fd00::7"}}}`)
	create(t, slicesPath, `{metadata: {name: impostor, labels: {kubernetes.io/service-name: kubernetes}},
  addressType: IPv4, endpoints: [{addresses: [203.0.113.9]}]}`)

	f := follow(t, kube.Options{Needs: fromNodes("role=storage", "role=none")}).synced()
	own := []string{"10.0.0.5", "10.1.0.5", "fd00::5", "198.51.100.5"}
	f.gets(policy.ZoneNodes, append(own, "10.0.0.2", "10.0.0.3", "10.0.0.7", "fd00::7", apiAddress)...)
	f.has(policy.ZoneControlPlane, "10.0.0.2", "10.0.0.3", apiAddress)
	f.has(policy.ZonePods, "10.244.1.0/24", "fd00:244:0:1::/64")
	f.gets(policy.ZoneServices, controlplane.ServiceCIDR)
	f.has("role=storage", own...)
	f.has("role=none")
	labtest.Check(t, equal("unmatched", fmt.Sprint(f.Facts().Unmatched), "[role=none]"))
	labtest.Check(t, equal("labels", fmt.Sprint(f.Facts().LabelsKnown, f.Facts().Labels), "true map[role:storage]"))
	f.saysNothing()

	f.SetNeeds(fromNodes("!role," + controlPlaneRole))
	f.has("!role,"+controlPlaneRole, "10.0.0.2")
	f.doesNotKnow("role=storage")

	create(t, serviceCIDRsPath, `{metadata: {name: more}, spec: {cidrs: [10.97.0.0/16, "fd00:96::/108"]}}`)
	f.gets(policy.ZoneServices, controlplane.ServiceCIDR, "10.97.0.0/16", "fd00:96::/108")
	remove(t, serviceCIDRsPath, "more")
	f.gets(policy.ZoneServices, controlplane.ServiceCIDR)
}

func TestChangesAndDeletionsRevoke(t *testing.T) {
	f := follow(t, kube.Options{Needs: fromNodes("role=storage")}).synced()
	f.has(policy.ZonePods)
	f.says(kube.NoteNoNode, thisNode, "--node-name")

	create(t, nodesPath, labelled(node(thisNode, "10.0.1.6", "10.244.1.0/24"), "role", "storage"))
	f.gets("role=storage", "10.0.1.6")
	f.saysNothing()
	moveNode(t, thisNode, "10.0.1.7")
	f.gets(policy.ZoneNodes, "10.0.1.7", apiAddress)

	patch(t, nodesPath+"/"+thisNode, `{metadata: {labels: {role: web, `+controlPlaneRole+`: ""}}}`)
	f.gets("role=storage")
	f.has(policy.ZoneControlPlane, "10.0.1.7", apiAddress)
	labtest.Eventually(t, func() error { return equal("this node's role", f.Facts().Labels["role"], "web") })

	remove(t, nodesPath, thisNode)
	f.gets(policy.ZoneNodes, apiAddress)
	f.has(policy.ZonePods)
	labtest.Eventually(t, func() error { return equal("labels known", f.Facts().LabelsKnown, false) })
}

func TestOnlyChangesOfMembersWake(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5"))
	create(t, nodesPath, node("peer", "10.0.0.6", "fd00::6"))
	f := follow(t, kube.Options{}).synced()
	f.gets(policy.ZoneNodes, "10.0.0.5", "10.0.0.6", "fd00::6", apiAddress)
	wakes := func(within time.Duration) bool {
		select {
		case <-f.changed:
			return true
		case <-time.After(within):
			return false
		}
	}
	labtest.Check(t, equal("woken by the first list", wakes(lab.Patience), true))

	for beat := range 10 {
		labtest.Check(t, heartbeat(thisNode, beat), heartbeat("peer", beat))
	}
	patch(t, nodesPath+"/peer", `{metadata: {labels: {unused: label}}, spec: {unschedulable: true}}`)
	moveNode(t, "peer", "fd00::6", "10.0.0.6")
	labtest.Check(t, equal("woken by heartbeats", wakes(time.Second), false))

	moveNode(t, "peer", "10.0.0.7")
	labtest.Check(t, equal("woken by a new address", wakes(lab.Patience), true))
	f.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.7", apiAddress)
}

func TestAbsurdMembersAreRefusedAndReported(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
	create(t, nodesPath, node("greedy", "10.0.0.6", "0.0.0.0/0", "::/0"))
	create(t, nodesPath, node("odd", "0.0.0.0", "127.0.0.1", "ff02::1"))
	f := follow(t, kube.Options{}).synced()
	f.gets(policy.ZoneNodes, "10.0.0.5", "10.0.0.6", apiAddress)
	f.has(policy.ZonePods, "10.244.1.0/24")
	f.says(kube.NoteRefused, `Node greedy: "0.0.0.0/0" (wider than /16), "::/0"`, "unspecified", "loopback", "multicast")

	remove(t, nodesPath, "greedy")
	remove(t, nodesPath, "odd")
	f.saysNothing()
}

func TestCustomResourcesCountWhenTheyAppearLater(t *testing.T) {
	create(t, nodesPath, labelled(node(thisNode, "10.0.0.5"), controlPlaneRole, ""))
	f := follow(t, kube.Options{}).synced()
	f.has(policy.ZonePods)

	calico := define(t, calicoPath, "IPPool")
	define(t, ciliumPath, "CiliumNode")
	for name, spec := range map[string]string{
		"v4":        `{cidr: 192.168.0.0/16, ipipMode: Always}`,
		"v6":        `{cidr: "fd00:ca1::/48", allowedUses: [Workload, Tunnel]}`,
		"balancers": `{cidr: 198.51.100.0/24, allowedUses: [LoadBalancer]}`,
	} {
		create(t, calicoPath, fmt.Sprintf(`{apiVersion: crd.projectcalico.org/v1, kind: IPPool, metadata: {name: %s}, spec: %s}`, name, spec))
	}
	create(t, ciliumPath, `{apiVersion: cilium.io/v2, kind: CiliumNode, metadata: {name: `+thisNode+`}, spec: {
  addresses: [{type: InternalIP, ip: 10.0.0.5}, {type: CiliumInternalIP, ip: 10.8.1.93}],
  ipam: {podCIDRs: [10.8.1.0/24], pools: {allocated: [{pool: blue, cidrs: [10.9.0.32/27]}]}}}}`)
	for _, f := range []*follower{f, follow(t, kube.Options{})} {
		f.gets(policy.ZonePods, "192.168.0.0/16", "fd00:ca1::/48", "10.8.1.0/24", "10.9.0.32/27")
		f.gets(policy.ZoneNodes, "10.0.0.5", "10.8.1.93", apiAddress)
		f.has(policy.ZoneControlPlane, "10.0.0.5", "10.8.1.93", apiAddress)
	}

	remove(t, crdsPath, calico)
	f.gets(policy.ZonePods, "10.8.1.0/24", "10.9.0.32/27")
	f.saysNothing()
	remove(t, nodesPath, thisNode)
	f.gets(policy.ZoneNodes, apiAddress)
}

func TestCalicosNewerGroupAndItsDisabledPools(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5"))
	define(t, calicoV3Path, "IPPool")
	for name, spec := range map[string]string{"old": `{cidr: 192.168.0.0/16}`, "new": `{cidr: 10.8.0.0/16}`, "outside": `{cidr: 172.16.0.0/12, disabled: true}`} {
		create(t, calicoV3Path, fmt.Sprintf(`{apiVersion: projectcalico.org/v3, kind: IPPool, metadata: {name: %s}, spec: %s}`, name, spec))
	}
	f := follow(t, kube.Options{}).synced()
	f.has(policy.ZonePods, "192.168.0.0/16", "10.8.0.0/16")

	// The first step of a migration. One follower sees a pod in the pool, and the other only knew the pool before.
	blind := follow(t, kube.Options{Kubeconfig: kubeconfigOf(t, tokenThatReads(t, "no-pods", ""))})
	grant(t, "system:serviceaccount:default:no-pods", "pools", `[{apiGroups: [projectcalico.org], resources: [ippools], verbs: [list, watch]}]`)
	blind.gets(policy.ZonePods, "192.168.0.0/16", "10.8.0.0/16")
	pod := runPod(t, "not-moved-yet", "{}", "nodeName: other", "192.168.3.3")
	patch(t, calicoV3Path+"/old", `{spec: {disabled: true}}`)
	patch(t, calicoV3Path+"/new", `{spec: {cidr: 10.9.0.0/16}}`)
	blind.gets(policy.ZonePods, "192.168.0.0/16", "10.9.0.0/16")
	f.gets(policy.ZonePods, "192.168.0.0/16", "10.9.0.0/16")
	finishPod(t, pod)
	f.gets(policy.ZonePods, "10.9.0.0/16")
}
