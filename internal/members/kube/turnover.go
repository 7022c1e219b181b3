package kube

import "iter"

// turnover holds the records that have come to a shelf, and gone from it, since the last census.
// It spares the next one a look at every pod.
type turnover struct{ came, gone map[*record]bool }

// replace notes that one record took another's place. Either may be nil, and so may the turnover.
func (t *turnover) replace(old, next *record) {
	if t == nil {
		return
	}
	if old != nil {
		delete(t.came, old)
		t.gone[old] = true
	}
	if next != nil {
		t.came[next] = true
	}
}

func (v *view) restartTurnover(of ...kind) {
	for _, k := range of {
		if v[k] != nil {
			v[k].turnover = &turnover{came: map[*record]bool{}, gone: map[*record]bool{}}
		}
	}
}

func (v *view) unchanged(k kind) bool {
	return v[k] != nil && v[k].turnover != nil && len(v[k].turnover.came)+len(v[k].turnover.gone) == 0
}

// candidatePods yields the pods that may belong on a list. If the list's test has become no
// wider since the last census, those are the pods that were on it then, and the new ones.
func (c *Cluster) candidatePods(name string, noWider bool) iter.Seq[*record] {
	pods := c.view[allPods]
	earlier, counted := c.census.pods[name]
	if !counted || !noWider || pods == nil || pods.turnover == nil {
		return c.view.records(allPods)
	}
	return func(yield func(*record) bool) {
		for _, pod := range earlier {
			if !pods.turnover.gone[pod] && !yield(pod) {
				return
			}
		}
		for pod := range pods.turnover.came {
			if !yield(pod) {
				return
			}
		}
	}
}
