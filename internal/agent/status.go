package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"

	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
)

const gapHeld, gapNotSaved = "held", "not-saved"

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
	Policy    string           `json:"policy"`
	Overrides config.Overrides `json:"overrides"`
	Daemon    bool             `json:"daemon"`
	Trial     *TrialStatus     `json:"trial,omitempty"`
	Warnings  []policy.Problem `json:"warnings"`
	// Hints says how the policy could be tighter.
	Hints []string `json:"hints"`
	// Banned counts the addresses and networks whose bans have not ended.
	Banned int `json:"bans"`
	// OtherFirewalls names those that filter this host's input too, and may drop what the policy allows.
	OtherFirewalls []string `json:"otherFirewalls"`
	loader.Status
}

// TrialStatus describes a policy that has not been confirmed.
type TrialStatus struct {
	SecondsLeft int `json:"secondsLeft"`
}

// Status compares the kernel with the last good policy, and that with the source.
func (n Node) Status(ctx context.Context, source config.Source) (*Status, error) {
	v, err := n.look(ctx, source)
	if err != nil {
		return nil, err
	}
	status := &Status{Status: v.found, Daemon: v.daemon != nil || v.report != nil, Warnings: []policy.Problem{}, Hints: []string{}}
	notReady := v.whyNotReady()
	notInSync := v.whyNotInSync()
	if notInSync == "" && !v.enforcing() {
		notInSync = notReady
	}
	status.Ready, status.InSync, status.Reason = notReady == "", notInSync == "", cmp.Or(notReady, notInSync)
	if v.policy != nil {
		status.Mode, status.Overrides = v.policy.Ruleset.Mode, v.policy.Overrides
		status.Warnings, status.Hints = WarningsOn(v.host, v.policy.Ruleset), append(status.Hints, v.policy.Ruleset.Hints...)
		if len(v.policy.Text.Bytes()) > 0 {
			status.Policy = v.policy.Origin()
		}
	}
	if v.Trial != nil {
		status.Trial = &TrialStatus{int(math.Ceil(v.now().Until(v.Trial.Deadline).Seconds()))}
	}
	status.Gaps = append(status.Gaps, v.gaps(status.Daemon)...)
	v.addBans(status)
	others, _ := inventory.OtherFirewalls() // `scan` says what could not be read.
	status.OtherFirewalls = append([]string{}, others...)
	return status, nil
}

// addBans leaves the gap to a daemon, which compares the bans one by one.
func (v *view) addBans(status *Status) {
	list, err := v.dir.ReadBans(v.wallClock(), nil)
	switch status.Banned = len(list.Bans); {
	case v.report != nil:
		return
	case list.Damaged:
		err = errors.New(DamagedBans)
	case status.Banned > 0 && v.found.Bans.Bare:
		err = errors.New("a layer lacks the saved bans; run `portguard restore`")
	}
	if err != nil {
		status.Gaps = append(status.Gaps, loader.Gap{Name: gapBans, Detail: err.Error()})
	}
}

func (v *view) whyNotReady() string {
	switch {
	case v.enforcing():
		return strings.Join(v.policy.Ruleset.Waiting, "\n")
	case v.report != nil && !v.report.Ready:
		return v.report.Reason
	case v.policy != nil && !v.found.Present:
		return "the saved policy is not in the kernel; run `portguard restore`"
	case v.policy != nil && (v.unknown == nil || v.policy.HasDigest(v.unknown.Digest)):
		advice := "run `portguard restore` or `portguard apply`"
		if v.report != nil {
			advice = "the daemon repairs damage within 5 s; if it is of another release than this command, restart it"
		}
		return "the kernel does not hold the last good policy whole; " + advice
	case v.damage != nil:
		return v.damage.Error()
	case v.found.Present:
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
	if err = cmp.Or(err, v.heldWithoutDaemon()); err != nil {
		return err.Error()
	}
	if v.policy == nil || wanted.Digest == v.policy.Digest {
		return ""
	}
	return fmt.Sprintf("%s differs from the policy in the kernel; `portguard plan` shows how", wanted.Origin())
}

// heldWithoutDaemon says that the file holds a trial that was undone, which a daemon will not enforce.
func (v *view) heldWithoutDaemon() error {
	if v.report != nil || v.Trial != nil {
		return nil
	}
	if wanted, _ := v.wanted(); wanted != nil && v.unconfirmed(&wanted.Request) && wanted != v.policy {
		return v.errUnconfirmed(&wanted.Request)
	}
	return nil
}

// gaps returns the exceptions that the loader cannot know of.
func (v *view) gaps(daemon bool) []loader.Gap {
	var gaps []loader.Gap
	add := func(name, detail string) { gaps = append(gaps, loader.Gap{Name: name, Detail: detail}) }
	if v.found.Present && !daemon {
		add("no-daemon", "no daemon is running, so nothing repairs damage or follows the file, the host or the cluster")
	}
	if v.report != nil {
		gaps = append(gaps, v.report.Gaps...)
	} else if err := v.heldWithoutDaemon(); err != nil {
		add(gapHeld, err.Error())
	}
	switch {
	case v.Trial != nil:
		add("trial", "the policy is on trial; "+confirmerOf(v.Trial)+" keeps it, and `portguard rollback` undoes it")
		if detail := v.whyTrialStays(daemon); detail != "" {
			add("trial-stuck", detail)
		}
	case v.enforcing() && v.policy.Disabled():
		add("disabled", "the mode is disabled, so no port is guarded")
	case v.report != nil:
	case v.damage != nil:
		add(gapNotSaved, v.damage.Error())
	case v.unknown != nil:
		add(gapNotSaved, "the policy in the kernel is not the one in "+v.dir.Dir+", so a reboot will not bring it back")
	}
	if mount := state.LateMount(v.dir.Dir); mount != "" && v.found.Present {
		add("late-state", "the state directory is on "+mount+", which is mounted after the network is up, "+
			"so a reboot opens the ports until then; keep the state on a local disk")
	}
	return gaps
}

func (v *view) whyTrialStays(daemon bool) string {
	timers := state.TimerTrouble()
	switch {
	case len(timers) == 0 && !daemon:
		return "the trial's timer is gone, so nothing undoes it; run `portguard rollback` or `portguard confirm`"
	case v.now().Until(v.Trial.Deadline) == 0:
		return strings.Join(slices.DeleteFunc(append([]string{"the trial has run out and has not been undone yet"}, timers...),
			func(text string) bool { return text == "" }), ": ")
	}
	return ""
}

// ErrNothingEnforced means that the kernel holds no policy.
var ErrNothingEnforced = errors.New("no policy is in the kernel; enforce one with `portguard apply`")

// KernelPolicy returns the policy that the kernel holds, or ErrNothingEnforced.
func (n Node) KernelPolicy(ctx context.Context, source config.Source) (*state.Revision, error) {
	v, err := n.look(ctx, source)
	switch {
	case err != nil:
		return nil, err
	case !v.found.Present:
		return nil, ErrNothingEnforced
	case v.policy == nil || !v.policy.HasDigest(v.found.Digest):
		return nil, cmp.Or(v.damage, v.unknownPolicy())
	}
	return v.policy.Parsed()
}

func (v *view) unknownPolicy() error {
	return fmt.Errorf("the kernel holds a policy that is not saved in %s; "+
		"give the --state-dir that it was applied with, or replace it with `portguard apply`", v.dir.Dir)
}
