package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"strings"

	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/state"
)

// Status is what the kernel holds against what is wanted.
type Status struct {
	// Ready is set if the last good policy was read back from the kernel, and all its zones are known.
	Ready bool `json:"ready"`
	// InSync is set if the kernel holds the present policy of the file, undamaged.
	InSync bool `json:"inSync"`
	// Reason says why one of them is not set.
	Reason string      `json:"reason"`
	Mode   policy.Mode `json:"mode"`
	// Policy is the file that the last good policy came from, or "--cluster".
	Policy    string          `json:"policy"`
	Overrides state.Overrides `json:"overrides"`
	Daemon    bool            `json:"daemon"`
	Trial     *TrialStatus    `json:"trial,omitempty"`
	loader.Status
}

// TrialStatus describes a policy that has not been confirmed.
type TrialStatus struct {
	SecondsLeft int `json:"secondsLeft"`
}

// Status compares the kernel with the last good policy, and that with the source.
func (n Node) Status(ctx context.Context, source Source) (*Status, error) {
	v, err := n.look(ctx, source)
	if err != nil {
		return nil, err
	}
	status := &Status{Status: v.kernel, Daemon: v.daemon != nil || v.report != nil}
	notReady := v.whyNotReady()
	notInSync := v.whyNotInSync()
	if notInSync == "" && !v.enforcing() {
		notInSync = notReady
	}
	status.Ready, status.InSync, status.Reason = notReady == "", notInSync == "", cmp.Or(notReady, notInSync)
	if v.policy != nil {
		status.Mode, status.Overrides = v.policy.Ruleset.Mode, v.policy.Overrides
		if len(v.policy.Text.Bytes()) > 0 {
			status.Policy = v.policy.Origin()
		}
	}
	if v.trial != nil {
		status.Trial = &TrialStatus{int(math.Ceil(v.trial.Deadline.Left().Seconds()))}
	}
	status.Gaps = append(status.Gaps, v.gaps(status.Daemon)...)
	return status, nil
}

func (v *view) whyNotReady() string {
	switch {
	case v.enforcing():
		return strings.Join(v.policy.Ruleset.Waiting, "\n")
	case v.report != nil && !v.report.Ready:
		return v.report.Reason
	case v.policy != nil && !v.kernel.Present:
		return "the saved policy is not in the kernel; run `portguard restore`"
	case v.policy != nil:
		return "the kernel does not hold the last good policy whole; run `portguard restore` or `portguard apply`"
	case v.savedErr != nil:
		return v.savedErr.Error()
	case v.kernel.Present:
		return v.unknownPolicy().Error()
	}
	return ErrNothingEnforced.Error()
}

func (v *view) whyNotInSync() string {
	if v.daemonJudges() {
		if v.report.InSync {
			return ""
		}
		return v.report.Reason
	}
	wanted, err := v.wanted()
	switch {
	case err != nil:
		return err.Error()
	case v.policy == nil || wanted.Digest() == v.policy.Digest():
		return ""
	}
	return fmt.Sprintf("%s differs from the policy in the kernel; `portguard plan` shows how", wanted.Origin())
}

// gaps returns the exceptions that the loader cannot know of.
func (v *view) gaps(daemon bool) []loader.Gap {
	var gaps []loader.Gap
	add := func(name, detail string) { gaps = append(gaps, loader.Gap{Name: name, Detail: detail}) }
	if v.kernel.Present && !daemon {
		add("no-daemon", "no daemon is running, so nothing repairs damage or follows the file, the host or the cluster")
	}
	switch {
	case v.trial != nil && v.trial.Deadline.Left() == 0:
		add("trial", "a trial has run out and has not been undone yet; if that lasts, run `portguard restore`")
	case v.trial != nil:
		add("trial", "the policy is on trial; `portguard confirm` keeps it")
	case !v.enforcing():
	case v.policy.Disabled():
		add("disabled", "the mode is disabled, so no port is guarded")
	case v.savedErr != nil:
		add("not-saved", v.savedErr.Error())
	case v.report != nil && v.report.SaveError != "":
		add("not-saved", v.report.SaveError)
	case v.report == nil && (v.saved == nil || v.saved.Digest != v.kernel.Digest):
		add("not-saved", "this policy is not the one in "+v.store.Dir+", so a reboot will not bring it back")
	}
	if v.report != nil {
		gaps = append(gaps, v.report.Gaps...)
	}
	return gaps
}

// ErrNothingEnforced means that the kernel holds no policy.
var ErrNothingEnforced = errors.New("no policy is in the kernel; enforce one with `portguard apply`")

// KernelPolicy returns the policy that the kernel holds, or ErrNothingEnforced.
func (n Node) KernelPolicy(ctx context.Context, source Source) (*Loaded, error) {
	v, err := n.look(ctx, source)
	switch {
	case err != nil:
		return nil, err
	case !v.kernel.Present:
		return nil, ErrNothingEnforced
	case v.policy == nil || v.policy.Digest() != v.kernel.Digest:
		return nil, cmp.Or(v.savedErr, v.unknownPolicy())
	}
	return v.policy, nil
}

func (v *view) unknownPolicy() error {
	return fmt.Errorf("the kernel holds a policy that is not saved in %s; "+
		"give the --state-dir that it was applied with, or replace it with `portguard apply`", v.store.Dir)
}
