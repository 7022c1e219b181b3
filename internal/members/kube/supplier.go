package kube

import (
	"context"
	"slices"

	"portguard/internal/host"
	"portguard/internal/members"
	"portguard/internal/policy"
)

// Supplier follows the API for as long as a policy needs it, or there is something to write there.
type Supplier struct {
	Options Options

	cluster *Cluster
	stop    context.CancelFunc
	// needs is what the policies ask for.
	policies []*policy.Policy
	needs    Needs
}

// Supply implements members.Supplier.
func (s *Supplier) Supply(ctx context.Context, in *members.Inputs) {
	if s.policies == nil || !slices.Equal(s.policies, in.Policies) {
		s.policies, s.needs = slices.Clone(in.Policies), NeedsOf(in.Policies...)
	}
	needed := !s.needs.OwnNodeOnly
	// An open node has to say so too, or its condition would go on calling it guarded.
	if writes := s.Options.NodeCondition || s.Options.Events || s.Options.LiftTaint != ""; !needed && !writes {
		if s.cluster != nil {
			s.stop()
			s.cluster = nil
		}
		return
	}
	if err := s.start(ctx, in.Facts); err != nil {
		in.Incomplete, in.Failing = in.Incomplete || needed, true
		in.Gaps = append(in.Gaps, members.Gap{Name: NoteAPI, Detail: err.Error()})
		return
	}
	s.cluster.SetNeeds(s.needs)
	// Asked before the facts, so that those are at least as new.
	in.Incomplete = in.Incomplete || needed && !s.cluster.Synced()
	notes := s.cluster.Notes()
	facts := s.cluster.Facts()
	facts.Feeds = in.Facts.Feeds
	in.Facts, in.Gaps = facts, append(in.Gaps, notes...)
	in.Failing = in.Failing || slices.ContainsFunc(notes, func(note Note) bool {
		return note.Name == NoteAPI || note.Name == NotePublication
	})
}

func (s *Supplier) start(ctx context.Context, saved policy.Facts) (err error) {
	if s.cluster != nil {
		return nil
	}
	options := s.Options
	saved.Feeds = nil
	options.Saved, options.Needs = saved, s.needs
	ctx, s.stop = context.WithCancel(ctx)
	if s.cluster, err = Start(ctx, options); err != nil {
		s.stop()
	}
	return err
}

// Report tells the cluster what the kernel holds, if the node is ready, or else why it is not.
func (s *Supplier) Report(enforced *policy.Ruleset, here *host.Snapshot, notReady string) {
	if s.cluster == nil {
		return
	}
	if notReady != "" {
		s.cluster.Report("", notReady)
	} else {
		s.cluster.Report(enforced.Mode, "")
	}
	if here != nil {
		s.cluster.SetLinks(here.Interfaces)
	}
}
