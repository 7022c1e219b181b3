package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"portguard/internal/members"
	"portguard/internal/members/kube/publication"
	"portguard/internal/policy"
)

// Source says where members come from.
type Source string

// The sources.
const (
	// Direct follows the Nodes and the other origins themselves.
	Direct Source = "direct"
	// Published follows what the controller has made of them.
	Published Source = "published"
)

// ParseSource reads the value of --members.
func ParseSource(text string) (Source, error) {
	if source := Source(text); source == Direct || source == Published {
		return source, nil
	}
	return "", errors.New("use direct or published")
}

// Options says how to reach the API, what to follow, and what to write there.
type Options struct {
	// Kubeconfig is a path; empty means the pod's service account.
	Kubeconfig string
	// NodeName names this machine's Node; empty means the host name in lower case, as for the kubelet.
	NodeName string
	// Members is Direct if empty.
	Members Source
	// Publishing is for the controller, which is no node. It follows every pod, and its own publication.
	Publishing bool
	// Namespace and Publication name the publication. They default to the pod's namespace or else
	// kube-system, and to publication.DefaultName.
	Namespace, Publication string

	// Saved holds the members that count until the API has given complete lists.
	Saved policy.Facts
	Needs Needs

	// NodeCondition keeps the condition PortguardReady on the Node.
	NodeCondition bool
	// Events records each change of readiness as an Event.
	Events bool
	// LiftTaint is the key of a taint to take off the Node when it is ready.
	LiftTaint string

	// Wake is raised after Facts, Notes or Survey has changed. It may be nil.
	Wake members.Signal
	// Logger defaults to slog.Default.
	Logger *slog.Logger
	// Dial opens connections to the API; nil means in the process's own network namespace.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
}

const podNamespaceFile = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

// WithDefaults fills in what was left out, and checks the names.
func (o Options) WithDefaults() (_ Options, err error) {
	if o.NodeName == "" {
		if o.NodeName, err = os.Hostname(); err != nil {
			return o, fmt.Errorf("find this node's name: %w; set --node-name", err)
		}
	}
	o.NodeName = strings.ToLower(strings.TrimSpace(o.NodeName))
	o.Logger = cmp.Or(o.Logger, slog.Default())
	own, _ := os.ReadFile(podNamespaceFile) // outside a pod there is none
	o.Namespace = cmp.Or(o.Namespace, strings.TrimSpace(string(own)), metav1.NamespaceSystem)
	o.Publication = cmp.Or(o.Publication, publication.DefaultName)
	if mistakes := validation.IsDNS1123Label(o.Namespace); len(mistakes) > 0 {
		return o, fmt.Errorf("--namespace %q: %s", o.Namespace, mistakes[0])
	}
	if mistakes := append(validation.IsDNS1123Subdomain(o.Publication), validation.IsValidLabelValue(o.Publication)...); len(mistakes) > 0 {
		return o, fmt.Errorf("--publication %q: %s", o.Publication, mistakes[0])
	}
	return o, nil
}
