//go:build cluster

package cluster

import (
	"errors"
	"net/netip"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/rollout"
)

const policyObject = "nodeguardpolicy/nodes"

// rollOut applies the ConfigMap's policy as a NodeGuardPolicy, with one more rule ahead of its own unless that is empty.
// It waits until the roll-out has ended as wanted, with a message that holds some text.
func (k *kubeadmCluster) rollOut(t *testing.T, rule string, force bool, want rollout.Phase, message string) {
	t.Helper()
	var policy map[string]any
	var added []any
	labtest.Check(t,
		yaml.Unmarshal([]byte(k.kubectl(t, "get", "configmap/portguard", inSystem, `--output=jsonpath={.data.config\.yaml}`)), &policy),
		yaml.Unmarshal([]byte("["+rule+"]"), &added))
	policy["rules"] = slices.Concat(added, k.rules)
	generation := k.kubectl(t, "apply", "--output=jsonpath={.metadata.generation}", "--filename="+yamlFile(t, map[string]any{
		"apiVersion": "portguard.internal/v1alpha1", "kind": "NodeGuardPolicy", "metadata": map[string]any{"name": "nodes"},
		"spec": map[string]any{"policy": policy, "rollout": map[string]any{"soak": "20s", "force": force}},
	}))
	var outcome string
	await(t, "the roll-out ends", func() (err error) {
		outcome, err = k.tryKubectl("get", policyObject, `--output=jsonpath={range .status.conditions[?(@.type=="Ready")]}{.observedGeneration} {.reason}: {.message}{end}`)
		ended := func(phase rollout.Phase) bool { return strings.HasPrefix(outcome, generation+" "+string(phase)+":") }
		if !slices.ContainsFunc([]rollout.Phase{rollout.Complete, rollout.RolledBack, rollout.Invalid}, ended) {
			return errors.Join(err, errors.New(outcome))
		}
		return nil
	})
	t.Log(k.kubectl(t, "get", "nodeguardpolicies,nodeguardstates"))
	labtest.Check(t, contains(outcome, nil)(string(want), message))
}

// The steps are those of the manual. The outsider's probes show that there is no gap.
func (k *kubeadmCluster) testMoveToPolicyObject(t *testing.T) {
	k.install(t, "--set=nodeGuardPolicy.name=nodes")
	k.rollOut(t, "", false, rollout.Complete, "")
	k.kubectl(t, "wait", "--for=condition=Ready", policyObject)
	for _, node := range []string{controlID.Name, workerID.Name} {
		labtest.Check(t, contains(k.tryKubectl("exec", k.guardOn(t, node), inSystem, "--", "portguard", "status"))("NodeGuardPolicy/nodes"))
	}
	labtest.Check(t, k.checkTraffic())
}

var webNodePorts = []netip.AddrPort{netip.AddrPortFrom(controlID.V4, 30080), netip.AddrPortFrom(workerID.V4, 30080)}

func (k *kubeadmCluster) testGoodChange(t *testing.T) {
	labtest.Check(t, allOpen(k.outsider, webNodePorts...))
	k.rollOut(t, "{name: web, ports: [30080], allow: [cluster]}", false, rollout.Complete, "")
	labtest.Check(t, allDropped(k.outsider, webNodePorts...), allOpen(k.control, webNodePorts...))
}

// The bad revision also lacks the good one's rule, so the NodePort tells which of the two a node has.
func (k *kubeadmCluster) testBadChange(t *testing.T) {
	const typo = "{name: typo, ports: [10250], allow: [198.51.100.0/24]}"
	defer k.keepOut(t, time.Second, webNodePorts[0])()
	defer keepProbing(t, "reaching the control plane's kubelet", time.Second, func() error { return connect(k.control, nodePort(10250), lab.Patience) })()

	k.rollOut(t, typo, false, rollout.RolledBack, `node worker refused the revision: rule "typo"`)
	k.rollOut(t, typo, true, rollout.RolledBack, "node worker no longer answers")
	await(t, "the canary has the last good revision again", func() error {
		return errors.Join(allOpen(k.control, netip.AddrPortFrom(workerID.V4, 10250)), dropped(k.outsider, webNodePorts[1]))
	})
	labtest.Check(t, contains(k.tryKubectl("logs", "client"))("serving"))
}

func (k *kubeadmCluster) testPlugin(t *testing.T) {
	shows := func(command string, texts ...string) {
		// The exit status is 1 where there is something to act on.
		out, _ := k.tryKubectl(strings.Fields("portguard " + command + " --timeout=" + patience.String())...)
		t.Logf("kubectl portguard %s\n%s", command, out)
		if err := contains(out, nil)(texts...); err != nil {
			t.Error(err)
		}
	}
	labtest.Check(t, k.podFinds("client", "silent", nodePort(2379)))
	shows("scan", "10255/tcp", "2379/tcp", "control, worker")
	shows("report", "2 nodes: 2 guarded.", "203.0.113.9", "pod/default/client")
	shows("explain --from=pod/default/client --port=2379 control", "drop: ", "as it leaves its node")

	// The runtime does not end a command whose client has gone.
	followers := func(want string) func() error {
		return func() error {
			return contains(k.worker.Try("pgrep --count --full '^[/a-z]*portguard events' || true", nil))(want)
		}
	}
	cmd := exec.Command(filepath.Join(*built, "kubectl-portguard"), "events", workerID.Name)
	cmd.Env = k.env
	events := labtest.Start(t, k.control, cmd)
	await(t, "the pod follows the events", followers("1"))
	_ = events.Stop(syscall.SIGKILL)
	await(t, "the pod has stopped following them", followers("0"))
}
