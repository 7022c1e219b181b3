package kube

import (
	"path"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// kind is a kind of object that is followed.
type kind int

const (
	nodes kind = iota
	apiEndpoints
	serviceCIDRs
	calicoPools
	ciliumNodes
	localPods
	kinds // how many there are
)

var (
	// zoneKinds holds the origins of members. Local pods are only checked against them.
	zoneKinds     = []kind{nodes, apiEndpoints, serviceCIDRs, calicoPools, ciliumNodes}
	podRangeKinds = []kind{nodes, calicoPools, ciliumNodes}
)

// resource says where the API serves a kind.
type resource struct {
	version      schema.GroupVersion
	kind, plural string
	object, list runtime.Object
	namespace    string
	// optional is set if an API that does not serve the resource has none of it.
	optional bool
}

var resources = [kinds]resource{
	nodes: {
		version: corev1.SchemeGroupVersion, kind: "Node", plural: "nodes",
		object: &corev1.Node{}, list: &corev1.NodeList{},
	},
	apiEndpoints: {
		version: discoveryv1.SchemeGroupVersion, kind: "EndpointSlice", plural: "endpointslices",
		object: &discoveryv1.EndpointSlice{}, list: &discoveryv1.EndpointSliceList{}, namespace: metav1.NamespaceDefault,
	},
	serviceCIDRs: {
		version: networkingv1.SchemeGroupVersion, kind: "ServiceCIDR", plural: "servicecidrs",
		object: &networkingv1.ServiceCIDR{}, list: &networkingv1.ServiceCIDRList{}, optional: true,
	},
	calicoPools: {
		version: schema.GroupVersion{Group: "crd.projectcalico.org", Version: "v1"}, kind: "IPPool", plural: "ippools",
		object: &custom[calicoPool]{}, list: &customList[calicoPool]{}, optional: true,
	},
	ciliumNodes: {
		version: schema.GroupVersion{Group: "cilium.io", Version: "v2"}, kind: "CiliumNode", plural: "ciliumnodes",
		object: &custom[ciliumNode]{}, list: &customList[ciliumNode]{}, optional: true,
	},
	localPods: {
		version: corev1.SchemeGroupVersion, kind: "Pod", plural: "pods",
		object: &corev1.Pod{}, list: &corev1.PodList{},
	},
}

// fieldSelector narrows a kind to the objects that matter on the named node.
func (k kind) fieldSelector(nodeName string) string {
	switch k {
	case apiEndpoints:
		return "metadata.name=kubernetes" // not the service-name label, which any slice may claim
	case localPods:
		return "spec.nodeName=" + nodeName
	default:
		return ""
	}
}

func (r *resource) path() string {
	root := "/apis"
	if r.version.Group == "" {
		root = "/api"
	}
	if r.namespace == "" {
		return path.Join(root, r.version.String(), r.plural)
	}
	return path.Join(root, r.version.String(), "namespaces", r.namespace, r.plural)
}

// String returns the name that RBAC messages and CustomResourceDefinitions use.
func (r *resource) String() string {
	return r.version.WithResource(r.plural).GroupResource().String()
}

// newScheme knows only the types in use. client-go's own would link in every API group.
func newScheme() *runtime.Scheme {
	scheme := runtime.NewScheme()
	for _, r := range resources {
		scheme.AddKnownTypeWithName(r.version.WithKind(r.kind), r.object)
		scheme.AddKnownTypeWithName(r.version.WithKind(r.kind+"List"), r.list)
		metav1.AddToGroupVersion(scheme, r.version)
	}
	scheme.AddKnownTypes(metav1.SchemeGroupVersion, &metav1.PartialObjectMetadata{})
	return scheme
}
