package kube

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
)

// store is where a reflector puts one kind. It keeps records, never the objects.
type store struct {
	cluster *Cluster
	kind    kind
	// shelf stays the store's own once the view has dropped it, so a mirror that is stopping changes nothing.
	shelf *shelf
}

var _ cache.TransformingStore = store{}

// put strips an object and keeps its record. Lists call it too, for each object as it
// arrives, so a list that breaks off still lets in the members that it showed.
func (s store) put(object any) *record {
	r := strip(object.(metav1.Object))
	c := s.cluster
	if node, ok := object.(*corev1.Node); ok && s.kind == ownNode {
		c.reporter.observe(node)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	records := s.shelf.records
	old := records[r.name]
	if r.equal(old) {
		return old
	}
	records[r.name] = r
	s.shelf.turnover.replace(old, r)
	s.stir()
	return r
}

// stir has the change published. The caller holds the cluster's lock.
func (s store) stir() {
	s.cluster.stale = s.cluster.stale || s.kind != publishedParts || !s.cluster.options.Publishing // which hears its own writes
	s.cluster.stirred.Raise()
}

// Transformer is applied to each object of a streaming list.
func (s store) Transformer() cache.TransformFunc {
	return func(object any) (any, error) { return s.put(object), nil }
}

func (s store) Add(object any) error { return s.Update(object) }

func (s store) Update(object any) error {
	s.put(object)
	return nil
}

func (s store) Delete(object any) error {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	name := keyOf(object.(metav1.Object))
	s.shelf.turnover.replace(s.shelf.records[name], nil)
	delete(s.shelf.records, name)
	s.stir()
	return nil
}

// Replace takes the records of a complete list.
func (s store) Replace(list []any, _ string) error {
	records := make(map[string]*record, len(list))
	for _, item := range list {
		r := item.(*record)
		records[r.name] = r
	}
	c := s.cluster
	c.problems.clear(problemKey("list", s.kind))
	c.mu.Lock()
	defer c.mu.Unlock()
	s.shelf.records, s.shelf.listed, s.shelf.turnover = records, true, nil
	s.stir()
	return nil
}

// setRefused records whether the API answered with an error, and whether that is one to do without.
func (s store) setRefused(refused, forbidden bool) {
	s.cluster.mu.Lock()
	defer s.cluster.mu.Unlock()
	if behind := refused && s.cluster.options.Publishing; s.shelf.forbidden != forbidden || s.shelf.behind != behind {
		s.shelf.forbidden, s.shelf.behind = forbidden, behind
		s.stir()
	}
}

func (s store) Resync() error { return nil }
