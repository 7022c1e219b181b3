//go:build apiserver

// Package apiserver tests the Kubernetes zones against a real kube-apiserver and etcd. The tests share
// one control plane, and reach it with the service account and RBAC of deploy/kubernetes.
package apiserver

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"portguard/internal/lab"
	"portguard/internal/lab/labtest"
	"portguard/test/apiserver/controlplane"
)

const (
	apiAddress = "192.0.2.1"
	thisNode   = "node1"
	// directAccount is for daemons in direct mode, which need the controller's ClusterRole.
	directAccount = "direct"
)

var (
	control         *lab.Namespace
	api             *controlplane.ControlPlane
	adminKubeconfig string
	// The tokens of the daemons' and the controller's accounts, and of directAccount.
	daemonToken, controllerToken, directToken string
)

func TestMain(m *testing.M) {
	if err := withControlPlane(m.Run); err != nil {
		log.Fatal(err)
	}
}

func withControlPlane(run func() int) error {
	dir, err := os.MkdirTemp("", "portguard-apiserver-")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	if control, err = lab.NewNamespace(); err != nil {
		return err
	}
	if err := control.Address("lo", apiAddress+"/32"); err != nil {
		return err
	}
	api, err = controlplane.Start(context.Background(), control, controlplane.Options{
		Dir: dir, Advertise: netip.MustParseAddr(apiAddress),
		// No controller makes the accounts that pods need, or takes the not-ready taint off again.
		APIServerFlags: []string{"--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"},
	})
	if err != nil {
		return err
	}
	defer api.Stop()
	if adminKubeconfig, err = api.Kubeconfig("tester", "system:masters"); err != nil {
		return err
	}
	if err := makeAccounts(); err != nil {
		return err
	}
	if run() != 0 {
		return errors.New("tests failed")
	}
	return nil
}

func makeAccounts() (err error) {
	for _, args := range [][]string{
		{"apply", "--validate=false", "-f", "../../deploy/kubernetes/portguard.yaml"},
		{"create", "serviceaccount", directAccount, "--namespace=kube-system"},
		{"create", "clusterrolebinding", directAccount, "--clusterrole=portguard-controller", "--serviceaccount=kube-system:" + directAccount},
	} {
		if _, err := kubectl(args...); err != nil {
			return err
		}
	}
	for account, token := range map[string]*string{"portguard": &daemonToken, "portguard-controller": &controllerToken, directAccount: &directToken} {
		if *token, err = kubectl("create", "token", account, "--namespace=kube-system", "--duration=2h"); err != nil {
			return err
		}
	}
	return nil
}

func kubectl(args ...string) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd := exec.Command(filepath.Join(os.Getenv(controlplane.BinVariable), "kubectl"), args...)
	cmd.Env = []string{"KUBECONFIG=" + adminKubeconfig, "HOME=" + filepath.Dir(adminKubeconfig)}
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := control.Run(cmd); err != nil {
		return "", fmt.Errorf("kubectl %s: %w: %s", args[0], err, &stderr)
	}
	return strings.TrimSpace(stdout.String()), nil
}

// writeKubeconfig writes one that logs in with a token.
func writeKubeconfig(t testing.TB, path, token string) string {
	t.Helper()
	labtest.Check(t, os.WriteFile(path, fmt.Appendf(nil, `{current-context: c, contexts: [{name: c, context: {cluster: c, user: c}}],
  clusters: [{name: c, cluster: {server: %q, certificate-authority: %q}}], users: [{name: c, user: {token: %q}}]}`,
		api.URL(), api.CAFile, token), 0o600))
	return path
}

func kubeconfigOf(t testing.TB, token string) string {
	t.Helper()
	return writeKubeconfig(t, filepath.Join(t.TempDir(), "kubeconfig"), token)
}

// stopAPI kills the API server, and returns what starts it again. The end of the test does so at the latest.
func stopAPI(t testing.TB) (start func(flags ...string)) {
	api.StopAPIServer()
	stopped := true
	start = func(flags ...string) {
		if stopped {
			stopped = false
			labtest.Check(t, api.StartAPIServer(context.Background(), flags...))
		}
	}
	t.Cleanup(func() { start() })
	return start
}
