package main

// This file holds what scan, init, plan, suggest and probe share.

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"portguard/internal/host"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

// noPolicy stands for a kernel that holds nothing.
var noPolicy = &policy.Ruleset{Mode: policy.Disabled}

// namesPolicy reports whether the flags ask about a policy other than the one in the kernel.
func (a *app) namesPolicy() bool { return a.namesFile() || a.cluster != nil || a.overrides.Mode != "" }

// namesFile reports whether a command that can judge the kernel is to judge a file instead.
// The variable also says where a file is yet to be written, so it counts only once that exists.
func (a *app) namesFile() bool {
	if a.config != "" && a.fromVariable["config"] {
		if _, err := os.Stat(a.config); errors.Is(err, fs.ErrNotExist) {
			a.stderr.Warnf("PORTGUARD_CONFIG names %s, which does not exist", a.config)
			return false
		}
	}
	return a.config != ""
}

func (a *app) warnEach(notes []string) {
	for _, note := range notes {
		a.stderr.Warnf("%s", note)
	}
}

// noIf turns an answer that has been printed into the exit status.
func noIf(no bool) error {
	if no {
		return errNo
	}
	return nil
}

// ownerText names a process, where the traffic is sent on to, or both.
func ownerText(process host.Process, forwardsTo []string) string {
	var words []string
	if process.PID != 0 {
		words = append(words, fmt.Sprintf("%s[%d]", process.Name, process.PID))
	}
	if len(forwardsTo) > 0 {
		words = append(words, "to "+wording.Abridge(forwardsTo, len(forwardsTo), 1, ""))
	}
	if len(words) == 0 {
		return "-"
	}
	return strings.Join(words, " ")
}
