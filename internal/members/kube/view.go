package kube

import (
	"context"
	"iter"
	"slices"
)

// shelf holds what is kept of one kind of object.
type shelf struct {
	records map[string]*record
	// listed is set by the first complete list, and stays set: from then on only the API's word removes a record.
	listed bool
	// forbidden is set while the API refuses to show a kind that one can do without.
	forbidden bool
	// behind is set while the controller's requests are refused, so that it does not vouch for what it last saw.
	behind bool
	// turnover is nil unless the last census counted these very records.
	turnover *turnover
	stop     context.CancelFunc
}

// view holds a shelf for each kind that is followed, and nil for the others.
type view [kinds]*shelf

// complete reports whether each kind is followed, and has been listed.
func (v *view) complete(of ...kind) bool {
	return !slices.ContainsFunc(of, func(k kind) bool { return v[k] == nil || !v[k].listed || v[k].behind })
}

// awaits reports whether one of the kinds is followed, and has neither been listed nor refused.
func (v *view) awaits(of ...kind) bool {
	return slices.ContainsFunc(of, func(k kind) bool { return v[k] != nil && !v[k].listed && !v[k].forbidden })
}

func (v *view) forbids(of ...kind) bool {
	return slices.ContainsFunc(of, func(k kind) bool { return v[k] != nil && v[k].forbidden })
}

// record returns nil if there is none of that name.
func (v *view) record(k kind, name string) *record {
	if v[k] == nil {
		return nil
	}
	return v[k].records[name]
}

func (v *view) records(of ...kind) iter.Seq[*record] {
	return func(yield func(*record) bool) {
		for _, k := range of {
			if v[k] == nil {
				continue
			}
			for _, r := range v[k].records {
				if !yield(r) {
					return
				}
			}
		}
	}
}
