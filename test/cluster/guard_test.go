//go:build cluster

package cluster

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
)

const (
	chart       = "../../deploy/helm/portguard"
	inSystem    = "--namespace=kube-system"
	daemonSet   = "daemonset/portguard"
	guardPods   = "--selector=app.kubernetes.io/component=guard"
	kubeletRule = "kubernetes/kubelet"
)

func (c *cluster) tryHelm(args ...string) (string, error) {
	return c.try(*helmProgram, append(args, inSystem, "--timeout="+patience.String())...)
}

// install installs the chart, or changes some values of the release, and waits for its pods.
func (c *cluster) install(t *testing.T, values ...string) {
	t.Helper()
	_, err := c.tryHelm(append([]string{"upgrade", "--install", "--reuse-values", "portguard", chart}, values...)...)
	labtest.Check(t, err)
	c.awaitRollout(t)
}

func (c *cluster) awaitRollout(t *testing.T) {
	t.Helper()
	c.kubectl(t, "rollout", "status", daemonSet, inSystem, "--timeout="+patience.String())
}

// container identifies the guard's running container; a restart changes it.
func (c *cluster) container(t *testing.T) string {
	t.Helper()
	return c.kubectl(t, "get", "pods", inSystem, guardPods, "--output=jsonpath={.items[0].status.containerStatuses[0].containerID}")
}

type status struct {
	Ready, InSync bool
	loader.Status
}

// status asks as an operator would.
func (c *cluster) status(t *testing.T) (s status) {
	t.Helper()
	// The exit status is 1 for a policy that is not in sync, and kubectl then adds a line.
	out, err := c.tryKubectl("exec", daemonSet, inSystem, "--", "portguard", "status", "--output=json")
	if json.NewDecoder(strings.NewReader(out[max(0, strings.Index(out, "{\n")):])).Decode(&s) != nil {
		t.Fatal(out, err)
	}
	return s
}

func (s status) rule(name string) (found loader.RuleStatus) {
	for _, rule := range s.Rules {
		if rule.Name == name {
			found = rule
		}
	}
	return found
}

// checkEnforcing checks that the kubelet is closed, and that both layers are there and count.
func (c *cluster) checkEnforcing(t *testing.T) {
	t.Helper()
	labtest.Check(t, c.closed())
	s := c.status(t)
	fast := false
	for _, link := range s.Interfaces {
		fast = fast || link.Name == "eth0" && link.FastPath == policy.TC
	}
	if !s.Ready || !s.InSync || !fast || s.Fallback != policy.Nftables || s.rule(kubeletRule).Dropped == 0 {
		t.Fatalf("the status is %+v", s)
	}
	t.Logf("gaps: %+v", s.Gaps)
}

// traces lists all on the node that could be portguard's. systemd and runc load cgroup programs of their own.
const traces = `bpftool prog | grep -E '^[0-9]+: (sched_cls|xdp)' || true
	bpftool map
	nft list tables | grep portguard || true
	find /sys/fs/bpf /var/lib/portguard -mindepth 1 2>/dev/null || true`

// awaitClean waits until the node holds nothing of portguard's, and is open again.
func (c *cluster) awaitClean(t *testing.T) {
	t.Helper()
	await(t, "the node is clean", func() error {
		if left := c.node.Run(t, traces); left != "" {
			return fmt.Errorf("it holds:\n%s", left)
		}
		return nil
	})
	labtest.Check(t, readsPodsOverBoth(c.outsider))
}

// awaitGone waits until the API holds nothing of portguard's either.
func (c *cluster) awaitGone(t *testing.T) {
	t.Helper()
	await(t, "every object is deleted", func() error {
		left := c.kubectl(t, "get", "--all-namespaces", "--output=name", "--selector=app.kubernetes.io/name=portguard",
			"pods,daemonsets,jobs,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings")
		if left != "" {
			return fmt.Errorf("these are left:\n%s", left)
		}
		return nil
	})
	c.awaitClean(t)
}
