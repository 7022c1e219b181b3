//go:build apiserver

package apiserver

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"portguard/internal/lab/labtest"
)

// Where objects live.
const (
	nodesPath        = "/api/v1/nodes"
	podsPath         = "/api/v1/namespaces/default/pods"
	eventsPath       = "/api/v1/namespaces/default/events"
	slicesPath       = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
	rbacPath         = "/apis/rbac.authorization.k8s.io/v1"
	crdsPath         = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	calicoPath       = "/apis/crd.projectcalico.org/v1/ippools"
	calicoV3Path     = "/apis/projectcalico.org/v3/ippools"
	namespacesPath   = "/api/v1/namespaces"
	ciliumPath       = "/apis/cilium.io/v2/ciliumnodes"
	servicesPath     = "/api/v1/namespaces/default/services"
	serviceCIDRsPath = "/apis/networking.k8s.io/v1/servicecidrs"
)

// send makes a request whose body is YAML text, or a value to marshal.
func send(method, path string, body any) ([]byte, error) {
	var text []byte
	var err error
	if source, isText := body.(string); isText {
		text, err = yaml.YAMLToJSON([]byte(source))
	} else if body != nil {
		text, err = json.Marshal(body)
	}
	if err != nil {
		return nil, err
	}
	contentType := "application/json"
	if method == http.MethodPatch {
		contentType = "application/merge-patch+json"
	}
	return api.Request(context.Background(), method, path, contentType, text)
}

func must(t testing.TB, method, path string, body any) []byte {
	t.Helper()
	answer, err := send(method, path, body)
	labtest.Check(t, err)
	return answer
}

func read[T any](t testing.TB, path string) (value T) {
	t.Helper()
	labtest.Check(t, json.Unmarshal(must(t, http.MethodGet, path, nil), &value))
	return value
}

// create makes an object, and removes it when the test ends.
func create(t testing.TB, collection string, body any) {
	t.Helper()
	var made metav1.PartialObjectMetadata
	labtest.Check(t, json.Unmarshal(must(t, http.MethodPost, collection, body), &made))
	t.Cleanup(func() { // the test may have removed it
		_, _ = send(http.MethodDelete, collection+"/"+made.Name+"?gracePeriodSeconds=0", nil)
	})
}

func patch(t testing.TB, path string, body any) {
	t.Helper()
	must(t, http.MethodPatch, path, body)
}

func remove(t testing.TB, collection, name string) {
	t.Helper()
	must(t, http.MethodDelete, collection+"/"+name, nil)
}

// node returns a Node with pod ranges, for the entries that are CIDRs, and internal addresses.
func node(name string, entries ...string) *corev1.Node {
	n := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{}, Annotations: map[string]string{}}}
	for _, entry := range entries {
		if strings.Contains(entry, "/") {
			n.Spec.PodCIDRs = append(n.Spec.PodCIDRs, entry)
			n.Spec.PodCIDR = n.Spec.PodCIDRs[0]
		} else {
			n.Status.Addresses = append(n.Status.Addresses, corev1.NodeAddress{Type: corev1.NodeInternalIP, Address: entry})
		}
	}
	return n
}

func labelled(n *corev1.Node, key, value string) *corev1.Node {
	n.Labels[key] = value
	return n
}

func moveNode(t testing.TB, name string, addresses ...string) {
	t.Helper()
	patch(t, nodesPath+"/"+name+"/status", map[string]any{"status": map[string]any{"addresses": node(name, addresses...).Status.Addresses}})
}

// runPod makes a pod in the default namespace, or as NAMESPACE/NAME. Its spec has more keys, and its labels are a YAML mapping.
func runPod(t testing.TB, name, labels, spec string, ips ...string) (path string) {
	t.Helper()
	collection := podsPath
	if namespace, rest, found := strings.Cut(name, "/"); found {
		collection, name = namespacesPath+"/"+namespace+"/pods", rest
	}
	create(t, collection, fmt.Sprintf(`{metadata: {name: %s, labels: %s}, spec: {%s, containers: [{name: c, image: none}]}}`, name, labels, spec))
	patch(t, collection+"/"+name+"/status", map[string]any{"status": running(ips...)})
	return collection + "/" + name
}

func running(ips ...string) corev1.PodStatus {
	status := corev1.PodStatus{Phase: corev1.PodRunning}
	for _, ip := range ips {
		status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: ip})
		status.PodIP = ips[0]
	}
	return status
}

func finishPod(t testing.TB, path string) {
	t.Helper()
	patch(t, path+"/status", `{status: {phase: Succeeded}}`)
}

// heartbeat changes a Node's status as a kubelet does when nothing has happened.
func heartbeat(name string, beat int) error {
	body := fmt.Sprintf(`{"status":{"conditions":[{"type":"Ready","status":"True","lastHeartbeatTime":"2030-01-01T00:%02d:%02dZ"}]}}`, beat/60%60, beat%60)
	_, err := api.Request(context.Background(), http.MethodPatch, nodesPath+"/"+name+"/status?fieldManager=kubelet", "application/strategic-merge-patch+json", []byte(body))
	return err
}

// inParallel calls do for 0 to count-1.
func inParallel(t testing.TB, count int, do func(i int) error) {
	t.Helper()
	var group errgroup.Group
	group.SetLimit(8)
	for i := range count {
		group.Go(func() error { return do(i) })
	}
	labtest.Check(t, group.Wait())
}

// define makes a CustomResourceDefinition, and waits until it is served. It is gone when the test ends.
func define(t testing.TB, collection, kind string) (name string) {
	t.Helper()
	parts := strings.Split(collection, "/")
	group, version, plural := parts[2], parts[3], parts[4]
	name = plural + "." + group
	t.Cleanup(func() {
		labtest.Eventually(t, func() error {
			if _, err := send(http.MethodGet, collection, nil); err == nil {
				return fmt.Errorf("%s is still served", name)
			}
			return nil
		})
	})
	create(t, crdsPath, fmt.Sprintf(`{metadata: {name: %s}, spec: {group: %s, scope: Cluster, names: {plural: %s, kind: %s},
  versions: [{name: %s, served: true, storage: true, schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}}]}}`,
		name, group, plural, kind, version))
	labtest.Eventually(t, func() error {
		_, err := send(http.MethodGet, collection, nil)
		return err
	})
	return name
}

// tokenThatReads makes an account that may follow Nodes, the API's endpoints, ServiceCIDRs and these resources.
func tokenThatReads(t testing.TB, account, resources string) string {
	t.Helper()
	create(t, namespacesPath+"/default/serviceaccounts", `{metadata: {name: `+account+`}}`)
	grant(t, "system:serviceaccount:default:"+account, account, `[{apiGroups: ["", discovery.k8s.io, networking.k8s.io],
  resources: [nodes, endpointslices, servicecidrs, `+resources+`], verbs: [list, watch]}]`)
	token, err := kubectl("create", "token", account)
	labtest.Check(t, err)
	return token
}

// grant binds a new ClusterRole with these rules to a user.
func grant(t testing.TB, user, role, rules string) {
	t.Helper()
	create(t, rbacPath+"/clusterroles", fmt.Sprintf(`{metadata: {name: %s}, rules: %s}`, role, rules))
	create(t, rbacPath+"/clusterrolebindings", fmt.Sprintf(
		`{metadata: {name: %s}, roleRef: {kind: ClusterRole, name: %[1]s}, subjects: [{kind: User, name: %q}]}`, role, user))
}
