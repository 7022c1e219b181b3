package kube

import (
	"path"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"portguard/internal/members/kube/publication"
)

// kind is a kind of object that is followed.
type kind int

const (
	nodes kind = iota
	ownNode
	apiEndpoints
	serviceCIDRs
	calicoPools
	calicoV3Pools
	ciliumNodes
	allPods
	namespaces
	services
	publishedParts
	kinds // how many there are
)

var (
	podRangeKinds = []kind{nodes, calicoPools, calicoV3Pools, ciliumNodes}
	// declinableKinds are those that a role may leave out. Each then has a gap of its own, which must not hide an outage.
	declinableKinds = []kind{allPods, namespaces, services}
)

// resource says where the API serves a kind.
type resource struct {
	version      schema.GroupVersion
	kind, plural string
	object, list runtime.Object
	// optional is set if an API that does not serve the resource has none of it.
	optional bool
}

var nodeResource = resource{
	version: corev1.SchemeGroupVersion, kind: "Node", plural: "nodes",
	object: &corev1.Node{}, list: &corev1.NodeList{},
}

var resources = [kinds]resource{
	nodes: nodeResource, ownNode: nodeResource,
	allPods: {
		version: corev1.SchemeGroupVersion, kind: "Pod", plural: "pods",
		object: &corev1.Pod{}, list: &corev1.PodList{},
	},
	services: {
		version: corev1.SchemeGroupVersion, kind: "Service", plural: "services",
		object: &corev1.Service{}, list: &corev1.ServiceList{},
	},
	apiEndpoints: {
		version: discoveryv1.SchemeGroupVersion, kind: "EndpointSlice", plural: "endpointslices",
		object: &discoveryv1.EndpointSlice{}, list: &discoveryv1.EndpointSliceList{},
	},
	serviceCIDRs: {
		version: networkingv1.SchemeGroupVersion, kind: "ServiceCIDR", plural: "servicecidrs",
		object: &networkingv1.ServiceCIDR{}, list: &networkingv1.ServiceCIDRList{}, optional: true,
	},
	calicoPools: {
		version: schema.GroupVersion{Group: "crd.projectcalico.org", Version: "v1"}, kind: "IPPool", plural: "ippools",
		object: &custom[calicoPool]{}, list: &customList[calicoPool]{}, optional: true,
	},
	calicoV3Pools: {
		version: schema.GroupVersion{Group: "projectcalico.org", Version: "v3"}, kind: "IPPool", plural: "ippools",
		object: &custom[calicoV3Pool]{}, list: &customList[calicoV3Pool]{}, optional: true,
	},
	ciliumNodes: {
		version: schema.GroupVersion{Group: "cilium.io", Version: "v2"}, kind: "CiliumNode", plural: "ciliumnodes",
		object: &custom[ciliumNode]{}, list: &customList[ciliumNode]{}, optional: true,
	},
	namespaces: {
		version: corev1.SchemeGroupVersion, kind: "Namespace", plural: "namespaces",
		object: &corev1.Namespace{}, list: &corev1.NamespaceList{},
	},
	publishedParts: {
		version: corev1.SchemeGroupVersion, kind: "ConfigMap", plural: "configmaps",
		object: &corev1.ConfigMap{}, list: &corev1.ConfigMapList{},
	},
}

// scope narrows a kind to the objects that matter.
type scope struct{ namespace, fields, labels string }

func (k kind) scope(o *Options) scope {
	const unfinished = "status.phase!=Succeeded,status.phase!=Failed"
	switch k {
	case ownNode:
		return scope{fields: fields.OneTermEqualSelector("metadata.name", o.NodeName).String()}
	case apiEndpoints: // not by the service-name label, which any slice may claim
		return scope{namespace: metav1.NamespaceDefault, fields: "metadata.name=kubernetes"}
	case allPods:
		return scope{fields: unfinished}
	case publishedParts:
		return scope{namespace: o.Namespace, labels: publication.Label + "=" + o.Publication}
	default:
		return scope{}
	}
}

// groupPath returns where the API says what it serves of the resource's group.
func (r *resource) groupPath() string {
	if r.version.Group == "" {
		return path.Join("/api", r.version.String())
	}
	return path.Join("/apis", r.version.String())
}

// path returns where the objects of one namespace are or, with none, all of them.
func (r *resource) path(namespace string) string {
	if namespace == "" {
		return path.Join(r.groupPath(), r.plural)
	}
	return path.Join(r.groupPath(), "namespaces", namespace, r.plural)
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
