//go:build apiserver

package apiserver

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"sigs.k8s.io/yaml"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/internal/rollout"
)

const (
	policyName   = "nodes"
	policiesPath = "/apis/portguard.internal/v1alpha1/nodeguardpolicies"
	statesPath   = "/apis/portguard.internal/v1alpha1/nodeguardstates"
)

// rackPorts are served by every machine of a rack. Each test closes its own.
var rackPorts = []uint16{kubeletPort, 9001, 9002, 9003, 9004, 9005, 9006}

// rack is a cluster of real daemons that follow one NodeGuardPolicy, on a bridge with the API server and an outsider.
type rack struct {
	t          *testing.T
	machines   []*machine
	outsider   *lab.Host
	controller *controller
	plugged    int
}

func installRollouts(t testing.TB) {
	files := []string{"-f", "../../deploy/kubernetes/crds.yaml", "-f", "testdata/rollout-rights.yaml"}
	t.Cleanup(func() { _, _ = kubectl(append([]string{"delete", "--wait=false"}, files[2:]...)...) })
	_, err := kubectl(append([]string{"apply"}, files...)...)
	labtest.Check(t, err)
	labtest.Eventually(t, func() error {
		_, policies := send(http.MethodGet, policiesPath, nil)
		_, states := send(http.MethodGet, statesPath, nil)
		return errors.Join(policies, states)
	})
	t.Cleanup(func() {
		_, _ = send(http.MethodDelete, policiesPath, nil)
		_, _ = send(http.MethodDelete, statesPath, nil)
	})
}

// newRack starts two workers and a control-plane node. The first is the canary.
func newRack(t *testing.T) *rack {
	installRollouts(t)
	labtest.Check(t, control.Bridge("rack"), control.Address("rack", apiAddress+"/24"))
	t.Cleanup(func() { labtest.Check(t, control.Delete("rack")) })
	r := &rack{t: t}
	r.outsider = r.plug()
	r.controller = startController(t, policyFile(t, ""))
	r.add("worker-a")
	r.add("worker-b")
	r.add("control")
	patch(t, nodesPath+"/control", `{metadata: {labels: {`+controlPlaneRole+`: ""}}}`)
	return r
}

func (r *rack) plug() *lab.Host {
	r.plugged++
	host, port := &lab.Host{Namespace: labtest.Namespace(r.t), V4: netip.AddrFrom4([4]byte{192, 0, 2, byte(10 + r.plugged)})}, fmt.Sprint("rack", r.plugged)
	labtest.Check(r.t, lab.Veth(host.Namespace, "eth0", control, port), control.Enslave("rack", port), host.Address("eth0", host.V4.String()+"/24"))
	r.t.Cleanup(func() { labtest.Check(r.t, control.Delete(port)) })
	return host
}

// add starts a machine, having shown that the outsider reaches its ports.
func (r *rack) add(name string) *machine {
	m := machineOn(r.t, &lab.Topology{Node: r.plug()}, name)
	labtest.Echo(r.t, m.Node.Namespace, "tcp", rackPorts...)
	r.opens(m, rackPorts...)
	create(r.t, nodesPath, node(name, m.Node.V4.String()))
	labtest.Check(r.t, heartbeat(name, 0))
	// Helm spells the ConfigMap just as the controller spells a revision.
	text, err := yaml.YAMLToJSON([]byte(followingPolicy + "}"))
	labtest.Check(r.t, err)
	text, err = yaml.JSONToYAML(text)
	labtest.Check(r.t, err)
	m.writePolicy(string(text))
	m.subscribe()
	m.env = append(m.env, "PORTGUARD_POLICY="+policyName)
	m.start()
	m.becomesReady()
	r.machines = append(r.machines, m)
	return m
}

// opens and closes wait until the outsider reaches a machine's ports, or does not.
func (r *rack) opens(m *machine, ports ...uint16) {
	r.t.Helper()
	for _, port := range ports {
		labtest.Eventually(r.t, func() error { return r.outsider.Reach("tcp", netip.AddrPortFrom(m.Node.V4, port), dropWait) })
	}
}

func (r *rack) closes(m *machine, ports ...uint16) {
	r.t.Helper()
	for _, port := range ports {
		labtest.Eventually(r.t, func() error {
			err := r.outsider.Reach("tcp", netip.AddrPortFrom(m.Node.V4, port), dropWait)
			return equal(fmt.Sprint(m.name, " drops the outsider on ", port), os.IsTimeout(err), true)
		})
	}
}

// closing returns the keys of a policy that keeps a port for the nodes.
func closing(port uint16) string {
	return fmt.Sprintf("rules: [{name: port%d, ports: [%[1]d], allow: [nodes]}]", port)
}

// applyPolicy is `kubectl apply` of followingPolicy with more keys.
func applyPolicy(t testing.TB, keys, pace string) error {
	path := filepath.Join(t.TempDir(), "policy.yaml")
	labtest.Check(t, os.WriteFile(path, fmt.Appendf(nil, "apiVersion: portguard.internal/v1alpha1\nkind: NodeGuardPolicy\nmetadata: {name: %s}\nspec: {policy: %s, %s}, rollout: {%s}}\n",
		policyName, followingPolicy, keys, pace), 0o600))
	_, err := kubectl("apply", "-f", path)
	return err
}

func (r *rack) apply(keys, pace string) {
	r.t.Helper()
	labtest.Check(r.t, applyPolicy(r.t, keys, pace))
}

func policyNow(t testing.TB) rollout.Policy {
	return read[rollout.Policy](t, policiesPath+"/"+policyName)
}

// ends waits until the present generation has ended in that phase, with the phrase in its condition.
func (r *rack) ends(phase rollout.Phase, phrase string) {
	r.t.Helper()
	var status rollout.PolicyStatus
	for last := ""; ; {
		// Each step has its own time limit.
		labtest.Eventually(r.t, func() error {
			p := policyNow(r.t)
			if status = p.Status; status.ObservedGeneration != p.Generation || fmt.Sprint(status) == last {
				return fmt.Errorf("the roll-out stands still: %+v", status)
			}
			return nil
		})
		if last = fmt.Sprint(status); status.Phase != rollout.Progressing && (status.Phase != rollout.Complete || status.Updated == status.Nodes) {
			break
		}
	}
	if status.Phase != phase || !strings.Contains(status.Conditions[0].Message, phrase) {
		r.t.Fatalf("want %s and %q, got %+v", phase, phrase, status)
	}
}

// state waits until a machine's NodeGuardState passes a check.
func (r *rack) state(m *machine, check func(rollout.State) bool) {
	r.t.Helper()
	labtest.Eventually(r.t, func() error {
		state := read[rollout.State](r.t, statesPath+"/"+m.name)
		return equal(fmt.Sprintf("the wanted state in %+v %+v", state.Spec, state.Status), check(state), true)
	})
}

func isTrying(s rollout.State) bool {
	return s.Spec.Trial != nil && s.Status.Trial == s.Spec.Trial.ID && s.Spec.Revision != s.Spec.Trial.Revision && s.Status.Progress != rollout.Failed
}

// reloads returns, for each machine but the canary, how often it has changed what it enforces or begun a trial.
func (r *rack) reloads() string {
	var counts []int
	for _, m := range r.machines[1:] {
		counts = append(counts, strings.Count(m.log(), "msg=enforcing")+strings.Count(m.log(), "is on trial"))
	}
	return fmt.Sprint(counts)
}

// killController also ends its lease, which a successor would otherwise wait out.
func (r *rack) killController() {
	_ = r.controller.Stop(syscall.SIGKILL)
	patch(r.t, leasePath, `{spec: {holderIdentity: ""}}`)
}

func (r *rack) startController() { r.controller = startController(r.t, policyFile(r.t, "")) }
