// Package controlplane runs a real etcd and kube-apiserver, and on request a
// controller manager and a scheduler, in a throw-away network namespace.
package controlplane

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"portguard/internal/lab"
)

// BinVariable names the environment variable that holds the folder with the programs.
const BinVariable = "KUBE_BIN"

// The cluster's address ranges.
const (
	ServiceCIDR = "10.96.0.0/16"
	PodCIDR     = "10.244.0.0/16"
)

const (
	apiServerName = "kubernetes.default.svc"
	apiPort       = 6443
	etcdURL       = "http://127.0.0.1:2379"
	startTimeout  = 5 * time.Minute
)

// Options describes a control plane.
type Options struct {
	// Dir is an empty folder for keys, data and each program's NAME.log.
	Dir string
	// Advertise is the API server's address. The namespace must have it.
	Advertise netip.Addr
	// Controllers adds kube-controller-manager, which hands out PodCIDR, and kube-scheduler.
	Controllers bool
	// APIServerFlags follow the defaults, and so override them.
	APIServerFlags []string
}

// ControlPlane is a running control plane.
type ControlPlane struct {
	*Authority
	options   Options
	namespace *lab.Namespace
	client    *http.Client
	serving   KeyPair
	admin     KeyPair
	apiServer *process
	others    []*process
}

// Start runs a control plane in the namespace, and waits until it is ready.
func Start(ctx context.Context, namespace *lab.Namespace, options Options) (*ControlPlane, error) {
	if os.Getenv(BinVariable) == "" {
		return nil, fmt.Errorf("%s is not set: run the test through make, which fetches etcd and kube-apiserver", BinVariable)
	}
	c := &ControlPlane{options: options, namespace: namespace}
	if err := c.start(ctx); err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

func (c *ControlPlane) start(ctx context.Context) (err error) {
	if c.Authority, err = newAuthority(c.options.Dir); err != nil {
		return err
	}
	firstService := netip.MustParsePrefix(ServiceCIDR).Addr().Next()
	if c.serving, err = c.Issue(apiServerName, nil, c.options.Advertise, firstService); err != nil {
		return err
	}
	if c.admin, err = c.Issue("admin", []string{"system:masters"}); err != nil {
		return err
	}
	if c.client, err = c.newClient(); err != nil {
		return err
	}
	err = c.runOther("etcd", "--data-dir="+filepath.Join(c.options.Dir, "etcd"), "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+etcdURL, "--advertise-client-urls="+etcdURL, "--listen-peer-urls=http://127.0.0.1:2380")
	if err != nil {
		return err
	}
	if err := c.StartAPIServer(ctx); err != nil || !c.options.Controllers {
		return err
	}
	return c.startControllers()
}

func (c *ControlPlane) startControllers() error {
	kubeconfig, err := c.Kubeconfig("controllers", "system:masters")
	if err != nil {
		return err
	}
	common := []string{"--kubeconfig=" + kubeconfig, "--leader-elect=false", "--secure-port=0"}
	if err := c.runOther("kube-scheduler", common...); err != nil {
		return err
	}
	return c.runOther("kube-controller-manager", append(common, "--service-account-private-key-file="+c.serving.Key,
		"--node-monitor-grace-period=20m", // an emulated kubelet may fall silent for minutes
		"--root-ca-file="+c.CAFile, "--allocate-node-cidrs", "--cluster-cidr="+PodCIDR)...)
}

func (c *ControlPlane) runOther(name string, args ...string) error {
	p, err := c.run(name, args)
	if err == nil {
		c.others = append(c.others, p)
	}
	return err
}

// StartAPIServer starts the API server again after StopAPIServer, with these extra flags, and waits until it is ready.
func (c *ControlPlane) StartAPIServer(ctx context.Context, flags ...string) (err error) {
	defaults := []string{
		"--etcd-servers=" + etcdURL,
		"--advertise-address=" + c.options.Advertise.String(),
		"--tls-cert-file=" + c.serving.Cert, "--tls-private-key-file=" + c.serving.Key,
		"--client-ca-file=" + c.CAFile,
		"--service-account-key-file=" + c.serving.Cert, "--service-account-signing-key-file=" + c.serving.Key,
		"--service-account-issuer=https://" + apiServerName,
		"--service-cluster-ip-range=" + ServiceCIDR,
		"--authorization-mode=Node,RBAC", "--allow-privileged=true",
		"--kubelet-client-certificate=" + c.admin.Cert, "--kubelet-client-key=" + c.admin.Key,
		"--kubelet-preferred-address-types=InternalIP",
		// Aggregated APIs, such as metrics-server's.
		"--requestheader-client-ca-file=" + c.CAFile, "--requestheader-allowed-names=" + apiServerName,
		"--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group",
		"--requestheader-extra-headers-prefix=X-Remote-Extra-",
		"--proxy-client-cert-file=" + c.serving.Cert, "--proxy-client-key-file=" + c.serving.Key,
	}
	if c.apiServer, err = c.run("kube-apiserver", slices.Concat(defaults, c.options.APIServerFlags, flags)); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	for {
		_, err := c.Request(ctx, http.MethodGet, "/readyz", "", nil)
		if err == nil {
			return nil
		}
		select {
		case <-c.apiServer.Done():
			return errors.New("kube-apiserver exited:\n" + c.apiServer.lastWords())
		case <-ctx.Done():
			return fmt.Errorf("kube-apiserver is not ready: %w\n%s", err, c.apiServer.lastWords())
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// StopAPIServer kills the API server and leaves etcd running.
func (c *ControlPlane) StopAPIServer() {
	if c.apiServer != nil {
		c.apiServer.kill()
		c.apiServer = nil
	}
}

// Stop kills every program. The caller removes Options.Dir.
func (c *ControlPlane) Stop() {
	c.StopAPIServer()
	for _, p := range c.others {
		p.kill()
	}
	c.others = nil
}

// Address returns where the API server listens.
func (c *ControlPlane) Address() netip.AddrPort {
	return netip.AddrPortFrom(c.options.Advertise, apiPort)
}

// URL returns the API server's base URL.
func (c *ControlPlane) URL() string { return "https://" + c.Address().String() }
