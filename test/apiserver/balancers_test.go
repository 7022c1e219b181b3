//go:build apiserver

package apiserver

import (
	"os"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/policy/policytest"
)

const balancingPolicy = "{version: 1, kubernetes: {enabled: true, loadBalancers: true}, profiles: [kubernetes]}"

func balancing(t *testing.T) kube.Needs {
	return kube.NeedsOf(policytest.MustParse(t, balancingPolicy, nil))
}

func createLoadBalancer(t *testing.T, name, ingress string) {
	create(t, servicesPath, `{metadata: {name: `+name+`}, spec: {type: LoadBalancer, ports: [{port: 10250}]}}`)
	patch(t, servicesPath+"/"+name+"/status", `{status: {loadBalancer: {ingress: `+ingress+`}}}`)
}

func TestTheAddressesOfServicesAreFollowed(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
	runPod(t, "stray", "{}", onMember, "172.16.3.7")
	createLoadBalancer(t, "web", `[{ip: 198.51.100.80}, {ip: "2001:db8::80"}, {hostname: lb.example.org}, {ip: 198.51.100.81, ipMode: Proxy}]`)
	create(t, servicesPath, `{metadata: {name: tenant}, spec: {ports: [{port: 1}],
  externalIPs: [198.51.100.82, 10.0.0.6, 10.0.0.5, `+apiAddress+`, 10.244.1.7, 172.16.3.7, 10.96.0.1, 10.96.9.9]}}`)
	config := policyFile(t, "")
	startController(t, config)
	published := follow(t, kube.Options{Members: kube.Published, Needs: balancing(t)}).synced()
	published.says(kube.NotePublication, "does not publish loadBalancers")
	published.doesNotKnow(loadBalancers)

	labtest.Check(t, os.WriteFile(config+".new", []byte(balancingPolicy), 0o600), os.Rename(config+".new", config))
	direct := follow(t, kube.Options{Needs: balancing(t)})
	bothGet := func(want ...string) {
		t.Helper()
		for _, f := range []*follower{direct, published} {
			f.gets(loadBalancers, want...)
			f.saysNothing()
		}
	}
	bothGet("198.51.100.80", "2001:db8::80", "198.51.100.82", "10.0.0.6")
	create(t, nodesPath, node("joiner", "10.0.0.6"))
	remove(t, servicesPath, "web")
	bothGet("198.51.100.82")
}

func TestGoingWithoutServicesHoldsUpNoMember(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5", "10.244.1.0/24"))
	createLoadBalancer(t, "web", "[{ip: 198.51.100.80}]")
	saved := policy.Facts{LoadBalancers: prefixes("198.51.100.66"), LoadBalancersKnown: true}
	f := follow(t, kube.Options{Kubeconfig: kubeconfigOf(t, tokenThatReads(t, "no-services", "pods")), Needs: balancing(t), Saved: saved}).synced()
	f.has(policy.ZoneNodes, "10.0.0.5", apiAddress)
	f.has(loadBalancers, "198.51.100.66")
	f.says(kube.NoteLoadBalancers, "grant list and watch on services")

	grant(t, "system:serviceaccount:default:no-services", "services", `[{apiGroups: [""], resources: [services], verbs: [list, watch]}]`)
	f.gets(loadBalancers, "198.51.100.80")
	f.saysNothing()
}
