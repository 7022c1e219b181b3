//go:build apiserver

package apiserver

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
)

func TestDaemonFollowsNodesThatJoinMoveAndLeave(t *testing.T) {
	m := newMachine(t)
	m.join()
	m.start()
	m.becomesReady()
	m.admits(m.Member, kubeletPort)
	m.admits(m.Pod, kubeletPort)
	m.drops(m.Outsider, kubeletPort)
	m.admits(m.Outsider, joinPorts...)

	create(t, nodesPath, node("joiner", addresses(m.Outsider)...))
	m.admits(m.Outsider, kubeletPort)
	remove(t, nodesPath, "joiner")
	m.drops(m.Outsider, kubeletPort)

	moveNode(t, "member", addresses(m.Outsider)...)
	m.admits(m.Outsider, kubeletPort)
	m.drops(m.Member, kubeletPort)

	create(t, nodesPath, node("greedy", "0.0.0.0/0", "::/0"))
	m.statusShows(kube.NoteRefused)
	m.drops(m.Member, kubeletPort)
}

func TestDaemonGuardsEtcdFromTheStart(t *testing.T) {
	m := newMachine(t)
	m.join()
	m.start()
	m.drops(m.Outsider, etcdPort)

	// A machine that has no Node yet can join from the machines' private range.
	remove(t, nodesPath, "member")
	m.drops(m.Member, kubeletPort)
	m.admits(m.Member, etcdPort)
	m.setPolicy(`zones: {control-plane: [10.0.0.5]}`)
	m.drops(m.Member, etcdPort)

	// The listed peer has no Node, as when etcd first forms.
	m.setPolicy(`zones: {control-plane: ["` + strings.Join(addresses(m.Member), `", "`) + `"]}`)
	m.admits(m.Member, etcdPort)
	m.drops(m.Outsider, etcdPort)

	// A new etcd member has a Node before it has the role.
	create(t, nodesPath, node("unlabelled", addresses(m.Outsider)...))
	m.admits(m.Outsider, etcdPort)
}

func TestDaemonUsesNodeLabels(t *testing.T) {
	m := newMachine(t)
	m.join()
	m.setPolicy(`zones: {storage: {fromNodes: role=storage}}, rules: [{name: disks, ports: [3988], allow: [storage], onNodes: tier=data}]`)
	m.start()
	m.becomesReady()
	m.admits(m.Member, 3988)
	patch(t, thisNodePath, `{metadata: {labels: {tier: data}}}`)
	m.drops(m.Member, 3988)
	patch(t, nodesPath+"/member", `{metadata: {labels: {role: storage}}}`)
	m.admits(m.Member, 3988)
	m.drops(m.Outsider, 3988)
}

func TestDaemonKeepsItsLabelsAndThePodRangesWhenItsNodeIsDeleted(t *testing.T) {
	m := newMachine(t)
	m.join()
	m.setPolicy(`rules: [{name: bastion, ports: [3988], allow: [any], onNodes: role=bastion}, {name: ssh, ports: [3988], allow: [nodes]},
  {name: data, ports: [9345], allow: [nodes], onNodes: tier=data}]`)
	patch(t, thisNodePath, `{metadata: {labels: {tier: data}}}`)
	m.start()
	m.becomesReady()

	remove(t, nodesPath, thisNode) // the only one with a pod range
	m.hasGap(kube.NoteNoNode, true)
	m.hasGap("stale-pod-ranges", true)
	for range 2 {
		m.becomesReady()
		for _, port := range []uint16{kubeletPort, 3988, 9345} {
			m.drops(m.Outsider, port)
			m.admits(m.Member, port)
		}
		m.admits(m.Pod, kubeletPort)
		m.stop()
		m.start()
		m.hasGap(kube.NoteNoNode, true)
	}
}

func TestAddingAProfileOpensNoPortOfAnother(t *testing.T) {
	const vxlanPort, etcdMetricsPort = 4789, 2381
	m := newMachine(t)
	m.openUDP(vxlanPort)
	labtest.Echo(t, m.Node.Namespace, "tcp", etcdMetricsPort)
	m.admits(m.Outsider, etcdMetricsPort)
	m.join()
	useProfiles := func(profiles string) {
		m.writePolicy("{version: 1, kubernetes: {enabled: true}, profiles: [" + profiles + "]}")
	}
	useProfiles("kubernetes, calico")
	m.start()
	m.becomesReady()
	m.besiege(vxlanPort)
	for _, profiles := range []string{"kubernetes, calico, docker", "kubernetes, calico, docker, kops"} {
		reloads, err := m.metric("portguard_reloads_total")
		labtest.Check(t, err)
		useProfiles(profiles)
		m.metricBecomes("portguard_reloads_total", reloads+1)
		m.drops(m.Outsider, etcdMetricsPort)
		m.admits(m.Member, etcdMetricsPort)
	}
}

func TestDaemonNamesAnIPVersionThatItsNodeLacks(t *testing.T) {
	m := newMachine(t)
	create(t, nodesPath, node(thisNode, m.Node.V4.String(), "10.244.1.0/24"))
	create(t, nodesPath, node("member", m.Member.V4.String()))
	m.start()
	m.becomesReady()
	m.hasGap(kube.NoteUnlisted, false) // in a single-stack cluster

	moveNode(t, "member", addresses(m.Member)...)
	m.hasGap(kube.NoteUnlisted, true)
	m.statusShows(m.Node.V6.String())
	m.setPolicy(`zones: {nodes: ["` + lab.Nodes6 + `"]}`)
	m.hasGap(kube.NoteUnlisted, false)
	m.setPolicy("")
	m.hasGap(kube.NoteUnlisted, true)
	moveNode(t, thisNode, addresses(m.Node)...)
	m.hasGap(kube.NoteUnlisted, false)
}

// The daemon starts as a pod does on a cold cluster: no token yet, nothing behind the API's Service address, no pod range.
// It may not list pods, whose own addresses would do in place of a range.
func TestDaemonAuditsUntilTheClusterIsKnown(t *testing.T) {
	token := tokenThatReads(t, "no-pods", "")
	grant(t, "system:serviceaccount:default:no-pods", "taints", `[{apiGroups: [""], resources: [nodes], verbs: [patch]}]`)
	createTaintedNode(t)
	m := newMachine(t)
	secrets := t.TempDir()
	const pod = `mount -t tmpfs none /var/run && mkdir -p /var/run/secrets/kubernetes.io &&
		ln -s "$1" /var/run/secrets/kubernetes.io/serviceaccount && exec "$2" run --lift-taint "$3"`
	cmd := exec.Command(labtest.NeedProgram(t, "unshare"), "--mount", "sh", "-c", pod, "sh", secrets, labtest.Binary(t), startupTaint)
	m.env = append(m.env, "PATH="+os.Getenv("PATH"), "PORTGUARD_KUBECONFIG=", "KUBERNETES_SERVICE_HOST=10.96.0.1", "KUBERNETES_SERVICE_PORT=6443")
	cmd.Env = m.env
	labtest.Check(t, m.Node.Route("eth1", "192.0.2.254", "10.96.0.0/16"))
	m.startAs(cmd)
	onlyAudits := func(because string) {
		t.Helper()
		labtest.Eventually(t, func() error { return equal("the log says "+because, strings.Contains(m.log(), because), true) })
		m.metricBecomes(`portguard_rule_info{mode="audit",rule="kubernetes/kubelet"}`, 1)
		m.metricBecomes("portguard_ready", 0)
		m.admits(m.Outsider, kubeletPort)
		labtest.Check(t, equal("taints", len(read[corev1.Node](t, thisNodePath).Spec.Taints), 3))
	}
	onlyAudits("serviceaccount/token")

	labtest.Check(t, os.Symlink(api.CAFile, secrets+"/ca.crt"), os.WriteFile(secrets+"/token", []byte(token), 0o600))
	m.statusShows("10.96.0.1:6443 cannot be reached")
	labtest.Check(t, control.Address("node", "10.96.0.1/32"))
	onlyAudits("pod range")

	patch(t, thisNodePath, `{spec: {podCIDR: 10.244.1.0/24, podCIDRs: [10.244.1.0/24, "fd00:244:0:1::/64"]}}`)
	m.becomesReady()
	m.drops(m.Outsider, kubeletPort)
	m.admits(m.Pod, kubeletPort)
	labtest.Eventually(t, func() error { return equal("the Node", written(t), "Ready=True taint:other") })
}

func TestDaemonEnforcesSavedMembersWhileTheAPIIsDown(t *testing.T) {
	m := newMachine(t)
	m.join()
	m.start()
	m.becomesReady()
	m.stop()
	startAPI := stopAPI(t)
	guardsAsSaved := func() {
		t.Helper()
		m.start()
		m.becomesReady()
		m.statusShows("cannot be reached")
		m.drops(m.Outsider, kubeletPort)
		m.admits(m.Member, kubeletPort)
		m.admits(m.Pod, kubeletPort)
	}
	guardsAsSaved()
	m.metricBecomes("portguard_reloads_total", 0)
	m.stop()

	// A reboot empties the kernel and keeps the state folder.
	if output, err := m.portguard("remove", "--state-dir", t.TempDir()); err != nil {
		t.Fatal(err, output)
	}
	m.admits(m.Outsider, kubeletPort)
	guardsAsSaved()
	m.metricBecomes("portguard_reloads_total", 1)

	startAPI()
	remove(t, nodesPath, "member")
	m.drops(m.Member, kubeletPort)
}
