package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	_ "k8s.io/client-go/plugin/pkg/client/auth/oidc" // as kubectl has
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"portguard/internal/wording"
)

// The chart and the manifests give the daemon's pods these.
const (
	guardLabels = "app.kubernetes.io/name=portguard,app.kubernetes.io/component=guard"
	container   = "portguard"
)

// cluster is the API, its Nodes, and portguard's pods.
type cluster struct {
	config *rest.Config
	client *rest.RESTClient
	params runtime.ParameterCodec
	// namespace is that of -n, or else the context's.
	namespace string
	nodes     map[string]*node
	// chosen holds those that the command asks, by name.
	chosen []*node
}

// node is what is needed of a Node, and the pod that guards it, if any.
type node struct {
	name      string
	labels    labels.Set
	addresses []corev1.NodeAddress
	podRanges []string
	// down is set if Kubernetes has lost touch with it.
	down bool
	pod  *guardPod
}

type guardPod struct {
	namespace, name string
	// trouble says why its container is not running.
	trouble string
}

// connect reads the Nodes and their pods, and chooses those that the names and the selector leave.
func (a *app) connect(ctx context.Context, names []string) (*cluster, error) {
	selector, err := labels.Parse(a.selector)
	if err != nil {
		return nil, fmt.Errorf("--selector: %w", err)
	}
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(a.loading, &a.overrides)
	c, err := newCluster(loader)
	if err != nil {
		return nil, err
	}
	if err := c.readNodes(ctx); err != nil {
		return nil, fmt.Errorf("list the Nodes: %w", err)
	}
	if err := c.choose(names, selector); err != nil {
		return nil, err
	}
	// Anyone can label a pod, so only a namespace that the caller has chosen is believed besides kube-system.
	var given bool
	if c.namespace, given, err = loader.Namespace(); err != nil {
		return nil, err
	} else if given {
		return c, c.findPods(ctx, c.namespace)
	}
	return c, c.findPods(ctx, slices.Compact([]string{metav1.NamespaceSystem, c.namespace})...)
}

func newCluster(loader clientcmd.ClientConfig) (*cluster, error) {
	config, err := loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return nil, errors.New("no cluster is configured; set KUBECONFIG, or use --kubeconfig")
	} else if err != nil {
		return nil, err
	}
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.UserAgent, config.QPS, config.WarningHandler = Name, -1, rest.NoWarnings{}
	config.APIPath, config.GroupVersion = "/api", &corev1.SchemeGroupVersion
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	reading := rest.CopyConfig(config)
	reading.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	reading.Timeout = cmp.Or(config.Timeout, time.Minute)
	client, err := rest.RESTClientFor(reading)
	return &cluster{config: config, client: client, params: runtime.NewParameterCodec(scheme), nodes: map[string]*node{}}, err
}

// each lists a resource page by page, so that a large cluster is never in memory whole.
func each[T runtime.Object](ctx context.Context, c *cluster, resource, namespace string, options metav1.ListOptions, use func(T)) error {
	for options.Limit = 500; ; {
		page, err := c.client.Get().NamespaceIfScoped(namespace, namespace != "").Resource(resource).VersionedParams(&options, c.params).Do(ctx).Get()
		if err != nil {
			return err
		}
		list, err := meta.ListAccessor(page)
		if err != nil {
			return err
		}
		err = meta.EachListItem(page, func(item runtime.Object) error {
			if object, ok := item.(T); ok {
				use(object)
			}
			return nil
		})
		if options.Continue = list.GetContinue(); err != nil || options.Continue == "" {
			return err
		}
	}
}

func (c *cluster) readNodes(ctx context.Context) error {
	return each(ctx, c, "nodes", "", metav1.ListOptions{}, func(n *corev1.Node) {
		c.nodes[n.Name] = &node{
			name: n.Name, labels: n.Labels, addresses: n.Status.Addresses, podRanges: n.Spec.PodCIDRs,
			down: slices.ContainsFunc(n.Status.Conditions, func(c corev1.NodeCondition) bool {
				return c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue
			}),
		}
	})
}

func (c *cluster) node(name string) (*node, error) {
	if c.nodes[name] == nil {
		return nil, errors.New(wording.Unknown("Node", name, slices.Sorted(maps.Keys(c.nodes))))
	}
	return c.nodes[name], nil
}

func (c *cluster) choose(names []string, selector labels.Selector) error {
	if len(names) == 0 {
		names = slices.Collect(maps.Keys(c.nodes))
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		n, err := c.node(strings.TrimPrefix(name, "node/"))
		if err != nil {
			return err
		}
		if selector.Matches(n.labels) && !slices.Contains(c.chosen, n) {
			c.chosen = append(c.chosen, n)
		}
	}
	if len(c.chosen) == 0 {
		return errors.New("no Node matches")
	}
	return nil
}

// findPods uses the first of the namespaces that has any.
func (c *cluster) findPods(ctx context.Context, namespaces ...string) error {
	options := metav1.ListOptions{LabelSelector: guardLabels}
	var failure error
	for _, namespace := range namespaces {
		found := false
		err := each(ctx, c, "pods", namespace, options, func(pod *corev1.Pod) {
			// While one pod replaces another, a node has two.
			if n := c.nodes[pod.Spec.NodeName]; n != nil && (n.pod == nil || n.pod.trouble != "") {
				n.pod = &guardPod{pod.Namespace, pod.Name, troubleOf(pod)}
			}
			found = true
		})
		if found || err != nil && !apierrors.IsForbidden(err) {
			return err
		}
		failure = cmp.Or(failure, err)
	}
	if failure != nil {
		return fmt.Errorf("find portguard's pods: %w", failure)
	}
	elsewhere := map[string]bool{}
	_ = each(ctx, c, "pods", "", options, func(pod *corev1.Pod) { elsewhere["-n "+pod.Namespace] = true }) // only for the advice
	advice := "install it, or name its namespace with -n"
	if len(elsewhere) > 0 {
		advice = "try " + wording.Enumerate(slices.Sorted(maps.Keys(elsewhere)), "or")
	}
	return fmt.Errorf("no pod in %s has the labels %s; %s", wording.Enumerate(namespaces, "or"), guardLabels, advice)
}

func troubleOf(pod *corev1.Pod) string {
	for _, status := range pod.Status.ContainerStatuses {
		switch state := status.State; {
		case status.Name != container:
		case state.Running != nil:
			return ""
		case state.Waiting != nil:
			return cmp.Or(state.Waiting.Reason, "waiting")
		case state.Terminated != nil:
			return cmp.Or(state.Terminated.Reason, "ended")
		}
	}
	return cmp.Or(string(pod.Status.Phase), "Unknown")
}
