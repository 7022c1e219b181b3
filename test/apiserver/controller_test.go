//go:build apiserver

package apiserver

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

const (
	partsPath = "/api/v1/namespaces/kube-system/configmaps"
	allParts  = partsPath + "?labelSelector=" + publication.Label
	leasePath = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/" + publication.DefaultName
	indexPath = partsPath + "/" + publication.DefaultName
)

// controller is the real program, with the controller's account.
type controller struct {
	*lab.Process
	logFile string
}

func (c *controller) log() string {
	text, _ := os.ReadFile(c.logFile)
	return string(text)
}

// startController starts a replica. When the test ends it is gone, with all that it wrote.
func startController(t testing.TB, config string) *controller {
	log := labtest.Keep(t, func() (*os.File, error) { return os.Create(filepath.Join(t.TempDir(), "log")) })
	cmd := exec.Command(labtest.Binary(t), "controller", "--config", config, "--kubeconfig", kubeconfigOf(t, controllerToken))
	cmd.Stdout, cmd.Stderr = log, log
	c := &controller{logFile: log.Name()}
	t.Cleanup(func() {
		_, _ = send(http.MethodDelete, leasePath, nil)
		_, _ = send(http.MethodDelete, allParts, nil)
		if t.Failed() {
			t.Logf("controller:\n%s", c.log())
		}
	})
	c.Process = labtest.Start(t, control, cmd)
	return c
}

func policyFile(t testing.TB, keys string) string {
	path := filepath.Join(t.TempDir(), "config.yaml")
	labtest.Check(t, os.WriteFile(path, []byte(followingPolicy+", "+keys+"}"), 0o600))
	return path
}

// parts returns the resource version of each published object, and the name of the shard that holds each address.
func parts(t testing.TB) (versions, shardOf map[string]string) {
	versions, shardOf = map[string]string{}, map[string]string{}
	for _, object := range read[corev1.ConfigMapList](t, allParts).Items {
		versions[object.Name] = object.ResourceVersion
		for _, members := range publication.ReadShard(object.BinaryData[publication.Key]).Shard {
			for _, member := range members {
				shardOf[member.Addr().String()] = object.Name
			}
		}
	}
	return versions, shardOf
}

// changedShards names the shards that were written since the versions were read. The index is also written to renew it.
func changedShards(t testing.TB, before map[string]string) []string {
	now, _ := parts(t)
	maps.DeleteFunc(now, func(name, version string) bool { return before[name] == version || name == publication.DefaultName })
	return slices.Sorted(maps.Keys(now))
}

func TestPublishedMembersAreTheDirectOnes(t *testing.T) {
	const keys = `zones: {storage: {fromNodes: role=storage}}, rules: [{name: a, ports: [1], allow: [storage], onNodes: rol=storage}]`
	create(t, nodesPath, labelled(node(thisNode, "10.0.0.5", "fd00::5", "10.244.1.0/24"), "role", "storage"))
	create(t, nodesPath, labelled(node("peer", "10.0.0.6", "10.244.2.0/24"), controlPlaneRole, ""))
	create(t, nodesPath, node("greedy", "10.0.0.7", "0.0.0.0/0"))
	f := follow(t, kube.Options{Members: kube.Published, Needs: needing(t, keys)})
	f.says(kube.NotePublication, "kube-system/portguard-members does not exist")
	f.doesNotKnow(policy.ZoneNodes, policy.ZoneControlPlane, policy.ZonePods, policy.ZoneServices, podAddresses, "role=storage")

	startController(t, policyFile(t, keys))
	want := follow(t, kube.Options{Needs: needing(t, keys)}).synced().Facts()
	labtest.Check(t, equal("facts", fmt.Sprint(f.synced().Facts()), fmt.Sprint(want)), equal("unmatched", fmt.Sprint(want.Unmatched), "[rol=storage]"))
	f.says(kube.NoteRefused, "the controller says", "Node greedy")

	versions, _ := parts(t)
	for beat := range 10 {
		labtest.Check(t, heartbeat("peer", beat))
	}
	runPod(t, "in-a-range", "{}", onThisNode, "10.244.1.7")
	create(t, nodesPath, node("joiner", "10.0.0.8", "fd00::8", "10.244.3.0/24"))
	f.gets(policy.ZonePods, "10.244.1.0/24", "10.244.2.0/24", "10.244.3.0/24")
	_, shardOf := parts(t)
	labtest.Check(t, equal("shards written", fmt.Sprint(changedShards(t, versions)), "["+shardOf["10.0.0.8"]+"]"))
}

func TestTheAccountsMayDoNoMoreThanTheyNeed(t *testing.T) {
	for account, denied := range map[string][]string{
		"portguard":            {"list pods", "patch configmaps/" + publication.DefaultName, "create configmaps"},
		"portguard-controller": {"patch configmaps/portguard", "create configmaps", "create leases", "update leases/kube-scheduler", "patch nodes"},
	} {
		for _, request := range denied {
			_, err := kubectl(append([]string{"auth", "can-i", "--namespace=kube-system", "--as=system:serviceaccount:kube-system:" + account}, strings.Fields(request)...)...)
			if exit, failed := errors.AsType[*exec.ExitError](err); !failed || exit.ExitCode() != 1 {
				t.Errorf("%s may %s: %v", account, request, err)
			}
		}
	}
}

// As on EKS: no range anywhere, and at first no pod either, since every node has the start-up taint.
func TestWithTheControllerPodsNeedNoRange(t *testing.T) {
	m := newMachine(t)
	create(t, nodesPath, node(thisNode, addresses(m.Node)...))
	m.subscribe()
	m.start()
	m.hasGap(kube.NotePublication, true)
	m.metricBecomes(`portguard_rule_info{mode="audit",rule="kubernetes/kubelet"}`, 1)
	m.metricBecomes("portguard_ready", 0)

	startController(t, m.path("config.yaml"))
	m.becomesReady()
	m.drops(m.Pod, kubeletPort)
	pod := runPod(t, "metrics-server", "{}", onThisNode, addresses(m.Pod)...)
	m.admits(m.Pod, kubeletPort)
	finishPod(t, pod)
	m.drops(m.Pod, kubeletPort)

	// A range in the file stands in for its pods.
	f := follow(t, kube.Options{Members: kube.Published}).synced()
	runPod(t, "listed", "{}", onThisNode, "10.64.0.7")
	runPod(t, "unlisted", "{}", onThisNode, "10.65.0.7")
	f.gets(podAddresses, "10.64.0.7", "10.65.0.7")
	m.setPolicy("zones: {pods: [10.64.0.0/16]}")
	f.gets(podAddresses, "10.64.0.0/16", "10.65.0.7")
}

func TestASelectorIsHeldUntilItIsPublished(t *testing.T) {
	const storage = `zones: {storage: {fromNodes: role=storage}}, rules: [{name: kubelet, ports: [10250], allow: [storage]}]`
	m := newMachine(t)
	m.join()
	patch(t, nodesPath+"/member", `{metadata: {labels: {role: storage}}}`)
	controllersFile := policyFile(t, "")
	first := startController(t, controllersFile)
	follow(t, kube.Options{Members: kube.Published}).synced()
	m.subscribe()
	m.expect(0, "", "plan")
	m.expect(0, "Applied", "apply")
	m.drops(m.Outsider, kubeletPort)
	m.admits(m.Pod, kubeletPort)

	m.setPolicy(storage)
	m.expect(2, `does not publish fromNodes "role=storage"`, "apply")
	m.start()
	m.hasGap("held", true)
	m.drops(m.Outsider, kubeletPort)

	labtest.Check(t, os.Rename(policyFile(t, storage), controllersFile))
	m.drops(m.Pod, kubeletPort)
	m.admits(m.Member, kubeletPort)
	m.hasGap("held", false)

	// A new leader whose file is broken goes on with the selectors that it finds published.
	labtest.Check(t, first.Stop(syscall.SIGTERM), os.WriteFile(controllersFile, []byte("nonsense"), 0o600))
	startController(t, controllersFile)
	create(t, nodesPath, labelled(node("more-storage", addresses(m.Outsider)...), "role", "storage"))
	m.admits(m.Outsider, kubeletPort)
}

// limitWrites leaves the controller the right to write just one ConfigMap, until restore is called.
func limitWrites(t *testing.T, name string) (restore func()) {
	const path = rbacPath + "/namespaces/kube-system/roles/portguard-controller"
	whole, limited := read[rbacv1.Role](t, path), read[rbacv1.Role](t, path)
	for i, rule := range limited.Rules {
		if slices.Contains(rule.Verbs, "patch") {
			limited.Rules[i].ResourceNames = []string{name}
		}
	}
	restore = func() { patch(t, path, map[string]any{"rules": whole.Rules}) }
	t.Cleanup(restore)
	patch(t, path, map[string]any{"rules": limited.Rules})
	labtest.Eventually(t, func() error {
		_, err := kubectl("auth", "can-i", "--namespace=kube-system", "--as=system:serviceaccount:kube-system:portguard-controller",
			"patch", "configmaps/"+publication.DefaultName)
		return equal("the index may be written", err == nil, false)
	})
	return restore
}

// The member is never lost and the outsider never gets in, whatever happens to the publication.
func TestThePublicationSurvivesItsMishaps(t *testing.T) {
	m := newMachine(t)
	m.openUDP(overlayPort)
	m.join()
	m.start()
	m.becomesReady()
	m.besiege(overlayPort)
	config := m.path("config.yaml")
	joins := 0
	// follows shows that the daemon takes in changes again, both ways, with no gap left.
	follows := func() {
		t.Helper()
		joins++
		name := fmt.Sprint("joiner", joins)
		create(t, nodesPath, node(name, "192.0.2.254"))
		reaches := func(want bool) {
			labtest.Eventually(t, func() error {
				ctx, cancel := context.WithTimeout(t.Context(), dropWait)
				defer cancel()
				conn, err := control.DialContext(ctx, "tcp", fmt.Sprint("192.0.2.2:", kubeletPort))
				if err == nil {
					_ = conn.Close()
				}
				return equal(name+" gets in", err == nil, want)
			})
		}
		reaches(true)
		remove(t, nodesPath, name)
		reaches(false)
		m.hasGap(kube.NotePublication, false)
	}

	t.Log("the node switches to published members before there is a controller")
	m.stop()
	m.subscribe()
	m.start()
	m.statusShows("does not exist")
	m.becomesReady()
	leader := startController(t, config)
	follows()

	t.Log("the member's shard is deleted, another is damaged, and they are put back")
	_, shardOf := parts(t)
	shard := shardOf[m.Member.V4.String()]
	labtest.Check(t, leader.Cmd.Process.Signal(syscall.SIGSTOP))
	remove(t, partsPath, shard)
	patch(t, indexPath+"-31", `{binaryData: {`+publication.Key+`: bm9uc2Vuc2U=}}`)
	m.statusShows("lacks shard")
	labtest.Check(t, leader.Cmd.Process.Signal(syscall.SIGCONT))
	follows()

	t.Log("the leader is killed between two shards, while the member's addresses move from one to the other")
	standby := startController(t, config)
	restore := limitWrites(t, shard)
	create(t, nodesPath, node("renamed", addresses(m.Member)...))
	remove(t, nodesPath, "member")
	labtest.Eventually(t, func() error {
		_, shardOf := parts(t)
		return equal("the shard that holds the member", shardOf[m.Member.V4.String()], "")
	})
	labtest.Check(t, equal("the standby leads", strings.Contains(standby.log(), "msg=leading"), false))
	_ = leader.Stop(syscall.SIGKILL)
	m.statusShows("is half written")
	m.stop() // nor does a daemon that starts now believe it
	m.start()
	m.statusShows("is half written")
	restore()
	labtest.Eventually(t, func() error {
		return equal("the standby has published", strings.Contains(standby.log(), "msg=published"), true)
	})
	follows()

	t.Log("the API server stops")
	startAPI := stopAPI(t)
	m.hasGap(kube.NoteAPI, true)
	startAPI()
	follows()
}

func TestAStalePublicationOnlyAdds(t *testing.T) {
	create(t, nodesPath, node(thisNode, "10.0.0.5"))
	create(t, nodesPath, node("peer", "10.0.0.6"))
	leader := startController(t, policyFile(t, ""))
	follow(t, kube.Options{Members: kube.Published}).synced()
	labtest.Check(t, leader.Stop(syscall.SIGTERM))

	index := publication.ReadIndex(read[corev1.ConfigMap](t, indexPath).BinaryData[publication.Key]).Index
	index.Renewed = index.Renewed.Add(-time.Hour)
	old, err := publication.Encode(index)
	labtest.Check(t, err)
	patch(t, indexPath, map[string]any{"binaryData": map[string][]byte{publication.Key: old.Data}})
	f, fresh := follow(t, kube.Options{Members: kube.Published, Saved: savedFacts()}), follow(t, kube.Options{Members: kube.Published})
	f.says(kube.NotePublication, "has not been renewed")
	f.has(policy.ZoneNodes, "10.0.0.5", "10.0.0.6", "10.0.0.66", apiAddress)
	fresh.says(kube.NotePublication, "has not been renewed")
	fresh.doesNotKnow(policy.ZoneNodes)

	startController(t, policyFile(t, ""))
	f.gets(policy.ZoneNodes, "10.0.0.5", "10.0.0.6", apiAddress)
	f.saysNothing()
}
