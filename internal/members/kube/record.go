package kube

import (
	"cmp"
	"net/netip"
	"slices"
	"unique"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"portguard/internal/members/kube/publication"
)

// record is all that is kept of an API object. It is immutable once built, and holds
// nothing that a heartbeat changes.
type record struct {
	name      string
	addresses []netip.Prefix
	ranges    []netip.Prefix
	labels    labelSet
	// claimed holds the externalIPs of a Service, whose addresses are its load balancer's and whose ranges its ClusterIPs.
	claimed []netip.Prefix
	kubelet kubelet
	// node is the name of the Node that runs a pod.
	node string
	// controlPlane follows from the labels.
	controlPlane bool
	// doubtful is set if the ranges count only where there is a sign of pods in them.
	doubtful bool
	// part is what a ConfigMap of the publication holds.
	part *publication.Part
	// refused says what was left out, and why.
	refused []string
}

func (r *record) equal(other *record) bool {
	return other != nil && slices.Equal(r.addresses, other.addresses) && slices.Equal(r.ranges, other.ranges) &&
		slices.Equal(r.claimed, other.claimed) && slices.Equal(r.labels, other.labels) && slices.Equal(r.refused, other.refused) &&
		r.kubelet == other.kubelet && r.node == other.node && r.doubtful == other.doubtful && r.part == other.part
}

// GetObjectKind and DeepCopyObject let a record stand in a list that a reflector reads.
func (r *record) GetObjectKind() schema.ObjectKind { return schema.EmptyObjectKind }
func (r *record) DeepCopyObject() runtime.Object   { return r }

type label struct{ key, value string }

// labelSet holds labels in the order of their keys. Nodes share most labels, so each is stored once.
type labelSet []unique.Handle[label]

func newLabelSet(labels map[string]string) labelSet {
	set := make(labelSet, 0, len(labels))
	for key, value := range labels {
		set = append(set, unique.Make(label{key, value}))
	}
	slices.SortFunc(set, func(a, b unique.Handle[label]) int { return compareKey(a, b.Value().key) })
	return set
}

func compareKey(l unique.Handle[label], key string) int { return cmp.Compare(l.Value().key, key) }

// Lookup, Has and Get implement labels.Labels.
func (s labelSet) Lookup(key string) (string, bool) {
	i, found := slices.BinarySearchFunc(s, key, compareKey)
	if !found {
		return "", false
	}
	return s[i].Value().value, true
}

func (s labelSet) Has(key string) bool {
	_, found := s.Lookup(key)
	return found
}

func (s labelSet) Get(key string) string {
	value, _ := s.Lookup(key)
	return value
}

func (s labelSet) asMap() map[string]string {
	labels := make(map[string]string, len(s))
	for _, l := range s {
		labels[l.Value().key] = l.Value().value
	}
	return labels
}
