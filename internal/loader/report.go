package loader

import (
	"time"

	"portguard/internal/loader/layer"
	"portguard/internal/policy"
)

// Result says what Apply did.
type Result struct {
	// Reloaded is set if a layer was given another policy than it held.
	Reloaded bool
	// Repairs says what damage to the same policy was repaired.
	// Following an interface or address that is new is neither a reload nor a repair.
	Repairs []string
	// Warnings names each layer or hook that is wanted and not available, with the way out.
	Warnings []string
	Bans     BanLayers
}

// Status is what the kernel holds, against a Ruleset.
type Status struct {
	// Present is set if the kernel holds anything of portguard's.
	Present bool `json:"-"`
	// Enforcing is set if the Ruleset was read back whole from a layer, and no layer holds another.
	Enforcing bool `json:"-"`
	// Digest is that of the Ruleset in the kernel; empty if there is none, or the layers differ.
	Digest string `json:"digest"`
	// LoadedAt is when the fast path was given that Ruleset. It is zero if there is no fast path.
	LoadedAt time.Time `json:"-"`
	Bans     BanLayers `json:"-"`
	// Fallback is the fallback that is really there.
	Fallback   policy.Fallback   `json:"fallback"`
	Interfaces []InterfaceStatus `json:"interfaces"`
	Rules      []RuleStatus      `json:"rules"`
	// HiddenPorts counts the packets dropped because they hid their ports.
	HiddenPorts uint64 `json:"hiddenPorts"`
	// Drift says how the kernel differs from the Ruleset.
	Drift []string `json:"drift"`
	// Gaps lists the known exceptions to the policy that apply on this node.
	Gaps []Gap `json:"gaps"`
	// Conntrack is nil if the kernel tracks no connections.
	Conntrack *ConntrackUse `json:"conntrack,omitempty"`
}

// InterfaceStatus is the fast path on one interface.
type InterfaceStatus struct {
	Name     string          `json:"name"`
	FastPath policy.FastPath `json:"fastPath"`
	// Reason says why FastPath is not the one that the policy asks for.
	Reason string `json:"reason"`
}

// RuleStatus is a rule and its counts over both layers.
type RuleStatus struct {
	Name string      `json:"name"`
	Mode policy.Mode `json:"mode"`
	layer.Count
	// Rate and Reject are the rule's. What they refuse counts as dropped.
	Rate   string `json:"rate,omitempty"`
	Reject bool   `json:"reject,omitempty"`
}

// Gap is an exception to the policy.
type Gap struct {
	// Name is the gap's row in docs/gaps.md.
	Name   string `json:"name"`
	Detail string `json:"detail"`
}

// ConntrackUse is how full the connection-tracking table is.
type ConntrackUse struct {
	Entries int `json:"entries"`
	Limit   int `json:"limit"`
}
