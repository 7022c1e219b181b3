//go:build apiserver

// Package plugin tests `kubectl portguard` against a real API server. A stand-in kubelet runs the real portguard in namespaces.
package plugin

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/test/apiserver/controlplane"
)

const apiAddress = "192.0.2.1"

type cluster struct {
	*controlplane.ControlPlane
	control *lab.Namespace
	kubelet kubelet
	// bin holds the plugin: the portguard binary, under the plugin's name.
	bin, admin string
}

type object = map[string]any

func newCluster(t *testing.T) *cluster {
	c := &cluster{control: labtest.Namespace(t), bin: t.TempDir()}
	labtest.Check(t, c.control.Address("lo", apiAddress+"/32"), os.Symlink(labtest.Binary(t), filepath.Join(c.bin, "kubectl-portguard")))
	var err error
	c.ControlPlane, err = controlplane.Start(t.Context(), c.control, controlplane.Options{
		Dir: t.TempDir(), Advertise: netip.MustParseAddr(apiAddress),
		APIServerFlags: []string{"--disable-admission-plugins=ServiceAccount", "--kubelet-preferred-address-types=Hostname"},
	})
	labtest.Check(t, err)
	t.Cleanup(c.Stop)
	c.admin, err = c.Kubeconfig("tester", "system:masters")
	labtest.Check(t, err)
	pair, err := c.Issue("kubelet", nil, netip.MustParseAddr(apiAddress))
	labtest.Check(t, err)
	listener, err := c.control.Listen(":10250")
	labtest.Check(t, err)
	server := &http.Server{Handler: c.kubelet.handler(), ErrorLog: log.New(io.Discard, "", 0)}
	go func() { _ = server.ServeTLS(listener, pair.Cert, pair.Key) }()
	t.Cleanup(func() { _ = server.Close() })
	return c
}

// create tries again, since a new API server makes its namespaces only after it is ready.
func (c *cluster) create(t *testing.T, path string, o object) {
	t.Helper()
	body, err := json.Marshal(o)
	labtest.Check(t, err)
	labtest.Eventually(t, func() error {
		_, err := c.Request(t.Context(), http.MethodPost, path, "application/json", body)
		return err
	})
}

func (c *cluster) addNode(t *testing.T, name, kind string, address netip.Addr, podRanges ...string) {
	t.Helper()
	addresses := []object{{"type": "Hostname", "address": apiAddress}}
	if address.IsValid() {
		labtest.Check(t, c.control.LocalRoute(address.String()+"/32")) // to the stand-in kubelet
		addresses = append(addresses, object{"type": "InternalIP", "address": address})
	}
	c.create(t, "/api/v1/nodes", object{
		"metadata": object{"name": name, "labels": object{"kind": kind}}, "spec": object{"podCIDRs": podRanges},
		"status": object{"addresses": addresses, "daemonEndpoints": object{"kubeletEndpoint": object{"Port": 10250}}},
	})
}

func (c *cluster) addPod(t *testing.T, namespace, name, node string, labels, status object) {
	t.Helper()
	path := "/api/v1/namespaces/" + namespace + "/pods"
	c.create(t, path, object{
		"metadata": object{"name": name, "labels": labels},
		"spec":     object{"nodeName": node, "containers": []object{{"name": "portguard", "image": "none"}}},
	})
	body, err := json.Marshal(object{"status": status})
	labtest.Check(t, err)
	_, err = c.Request(t.Context(), http.MethodPatch, path+"/"+name+"/status", "application/merge-patch+json", body)
	labtest.Check(t, err)
}

var guardLabels = object{"app.kubernetes.io/name": "portguard", "app.kubernetes.io/component": "guard"}

func inState(state object) object {
	return object{"phase": "Running", "containerStatuses": []object{{"name": "portguard", "image": "none", "state": state}}}
}

func (c *cluster) addGuard(t *testing.T, namespace, node string, run container) {
	t.Helper()
	c.kubelet.containers.Store(namespace+"-"+node, run)
	c.addPod(t, namespace, namespace+"-"+node, node, guardLabels, inState(object{"running": object{}}))
}

// machine runs the real portguard in a namespace.
type machine struct {
	*lab.Host
	binary string
	env    []string
}

func newMachine(t *testing.T, host *lab.Host, name, policy, kubeconfig string) *machine {
	dir := t.TempDir()
	labtest.Check(t, os.WriteFile(filepath.Join(dir, "config.yaml"), []byte(policy), 0o600))
	return &machine{host, labtest.Binary(t), []string{
		"PORTGUARD_CONFIG=" + filepath.Join(dir, "config.yaml"), "PORTGUARD_STATE_DIR=" + filepath.Join(dir, "state"),
		"PORTGUARD_BPFFS=" + labtest.BPFFS(t), "PORTGUARD_NODE_NAME=" + name, "PORTGUARD_KUBECONFIG=" + kubeconfig,
	}}
}

func (m *machine) command(args ...string) *exec.Cmd {
	cmd := exec.Command(m.binary, args...)
	cmd.Env = m.env
	return cmd
}

func (m *machine) exec(c call) int {
	cmd := m.command(c.command[1:]...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = c.stdin, c.stdout, c.stderr
	_ = m.Run(cmd)
	return cmd.ProcessState.ExitCode()
}

// command goes through the real kubectl, which finds the plugin on the PATH.
func (c *cluster) command(args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(os.Getenv(controlplane.BinVariable), "kubectl"), append([]string{"portguard"}, args...)...)
	cmd.Env = []string{"KUBECONFIG=" + c.admin, "PATH=" + c.bin, "HOME=" + c.bin}
	return cmd
}

// try runs a command line, and checks its exit status and that it prints what matches each pattern, or with "!" does not.
// The time limit for a node is long unless the line sets it.
func (c *cluster) try(line string, status int, patterns ...string) (string, error) {
	var output strings.Builder
	cmd := c.command(slices.Insert(strings.Fields(line), 1, "--timeout=2m")...)
	cmd.Stdout, cmd.Stderr = &output, &output
	var errs []error
	if err := c.control.Run(cmd); cmd.ProcessState.ExitCode() != status {
		errs = append(errs, errors.Join(fmt.Errorf("want exit status %d", status), err))
	}
	for _, pattern := range patterns {
		if text, absent := strings.CutPrefix(pattern, "!"); regexp.MustCompile("(?m)"+text).MatchString(output.String()) == absent {
			errs = append(errs, fmt.Errorf("want %q", pattern))
		}
	}
	if errs != nil {
		return "", fmt.Errorf("kubectl portguard %s: %w\n%s", line, errors.Join(errs...), &output)
	}
	return output.String(), nil
}

func (c *cluster) expect(t *testing.T, line string, status int, patterns ...string) string {
	t.Helper()
	output, err := c.try(line, status, patterns...)
	if err != nil {
		t.Error(err)
	} else if *showOutput {
		t.Logf("$ kubectl portguard %s\n%s", line, output)
	}
	return output
}

var showOutput = flag.Bool("show", false, "log what each command prints")
