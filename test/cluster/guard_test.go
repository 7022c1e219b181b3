//go:build cluster

package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"testing"

	"portguard/internal/lab/labtest"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/test/vm/machine"
)

const (
	chart       = "../../deploy/helm/portguard"
	inSystem    = "--namespace=kube-system"
	daemonSet   = "daemonset/portguard"
	guardPods   = "--selector=app.kubernetes.io/component=guard"
	kubeletRule = "kubernetes/kubelet"

	// A second controller on the only node would be idle, and slow to emulate.
	oneController = "--set=controller.replicas=1"
	// withCheck is the chart's default, which install turns off to spare each change a pod.
	withCheck = "--set=checkPolicy=true"
)

func (c *cluster) tryHelm(args ...string) (string, error) {
	return c.try(*helmProgram, append(args, inSystem, "--timeout="+patience.String())...)
}

// install installs the chart, or changes some values of the release, and waits for its pods.
func (c *cluster) install(t *testing.T, values ...string) {
	t.Helper()
	_, err := c.tryHelm(append([]string{"upgrade", "--install", "--reuse-values", "portguard", chart, "--set=checkPolicy=false"}, values...)...)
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
func (c *cluster) status(t *testing.T) status {
	t.Helper()
	return c.statusOf(t, daemonSet)
}

func (c *cluster) statusOf(t *testing.T, pod string) (s status) {
	t.Helper()
	await(t, "the pod gives its status", func() error {
		// The exit status is 1 for a policy that is not in sync, and kubectl then adds a line.
		out, err := c.tryKubectl("exec", pod, inSystem, "--", "portguard", "status", "--output=json")
		if json.NewDecoder(strings.NewReader(out[max(0, strings.Index(out, "{\n")):])).Decode(&s) != nil {
			return errors.Join(err, errors.New(out))
		}
		return nil
	})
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

// gap returns the detail of a gap, or nothing if it does not apply.
func (s status) gap(name string) string {
	for _, gap := range s.Gaps {
		if gap.Name == name {
			return gap.Detail
		}
	}
	return ""
}

// awaitBootUnit waits until the pod has installed the boot unit, which it does in the background.
func awaitBootUnit(t *testing.T, node *machine.Server) {
	t.Helper()
	await(t, "the boot unit is installed", func() error {
		_, err := node.Try("systemctl is-enabled portguard-boot; systemctl is-active portguard-boot-count.timer", nil)
		return err
	})
}

// checkEnforcing checks that the kubelet is closed, and that both layers are there and count.
func (c *cluster) checkEnforcing(t *testing.T) {
	t.Helper()
	await(t, "both layers enforce", func() error {
		if err := c.closed(); err != nil {
			return err
		}
		s := c.status(t)
		fast := false
		for _, link := range s.Interfaces {
			fast = fast || link.Name == "eth0" && link.FastPath == policy.TC
		}
		if !s.Ready || !s.InSync || !fast || s.Fallback != policy.Nftables || s.rule(kubeletRule).Dropped == 0 || s.gap("boot-unit") != "" {
			return fmt.Errorf("the status is %+v", s)
		}
		return nil
	})
}

// traces lists all on the node that could be portguard's. systemd and runc load cgroup programs of their own.
const traces = `bpftool prog | grep -E '^[0-9]+: (sched_cls|xdp)' || true
	bpftool map
	nft list tables | grep portguard || true
	find /etc/systemd -name 'portguard-boot*'
	systemctl list-units --all --no-legend 'portguard-boot*'
	find /sys/fs/bpf /var/lib/portguard -mindepth 1 2>/dev/null || true`

// awaitClean waits until the node holds nothing of portguard's, and is open again.
func (c *cluster) awaitClean(t *testing.T) {
	t.Helper()
	await(t, "the node is clean", func() error {
		// bpftool fails on a map that goes while it lists them.
		if left, err := c.node.Try(traces, nil); err != nil || left != "" {
			return errors.Join(err, fmt.Errorf("it holds:\n%s", left))
		}
		return readsPodsOverBoth(c.outsider)
	})
}

// awaitGone waits until the API holds nothing of portguard's either.
func (c *cluster) awaitGone(t *testing.T) {
	t.Helper()
	c.awaitNoObjects(t)
	c.awaitClean(t)
}

func (c *cluster) awaitNoObjects(t *testing.T) {
	t.Helper()
	await(t, "every object is deleted", func() error {
		all, err := c.tryKubectl("get", "--all-namespaces", "--output=name",
			"pods,daemonsets,deployments,replicasets,jobs,configmaps,leases,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings")
		if left := regexp.MustCompile(".*portguard.*").FindAllString(all, -1); left != nil {
			return fmt.Errorf("these are left: %s", left)
		}
		return err
	})
}

// awaitPublication waits until a daemon follows the controller, and checks that it cannot have asked for the pods itself.
func (c *cluster) awaitPublication(t *testing.T, pod string) {
	t.Helper()
	await(t, "the daemon has the controller's members", func() error {
		if s := c.statusOf(t, pod); !s.InSync || s.gap("publication")+s.gap("kubernetes-api") != "" {
			return fmt.Errorf("the status is %+v", s)
		}
		return nil
	})
	// The exit status is 1 for no.
	out, _ := c.tryKubectl("auth", "can-i", "list", "pods", inSystem, "--as=system:serviceaccount:kube-system:portguard")
	if strings.TrimSpace(out) != "no" {
		t.Errorf("may a daemon list pods? %s", out)
	}
}
