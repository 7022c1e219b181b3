// Package config turns the text of a policy file, its zone files and its profiles into a policy.Policy.
package config

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"portguard/internal/policy"
	"portguard/internal/wording"
)

// Version is the newest policy format that this build reads.
const Version = 1

// Limits on a policy, beside MaxRules.
const (
	MaxPrefixes      = 1_000_000
	MaxZones         = 64
	MaxPolicyBytes   = 8 << 20
	MaxZoneFileBytes = 64 << 20
	MaxNameBytes     = 63
)

// Read reads a policy file and its zone files. The error is Problems if they hold mistakes,
// and matches fs.ErrNotExist if the policy file itself is missing.
func Read(path string) (*policy.Policy, error) {
	text, err := readAtMost(path, MaxPolicyBytes)
	if err != nil {
		return nil, err
	}
	return Parse(path, text, nil)
}

// Parse reads the text of the policy file at path. It hands readFile the resolved path of each
// zone file; nil stands for ReadFile. The error is Problems.
func Parse(path string, text []byte, readFile func(path string) ([]byte, error)) (*policy.Policy, error) {
	return new(Cache).Parse(path, text, readFile)
}

// ClusterText returns the smallest policy file: the kubernetes profile, with the entries as the cluster.
func ClusterText(entries []string) ([]byte, error) {
	var text strings.Builder
	for entry := range listItems(strings.Join(entries, ",")) {
		if _, err := parseEntry(entry); err != nil {
			return nil, err
		}
		quoted, err := json.Marshal(entry)
		if err != nil {
			return nil, err
		}
		fmt.Fprintf(&text, "    - %s\n", quoted)
	}
	if text.Len() == 0 {
		return nil, errors.New("the cluster has no address: give its node and pod ranges, such as 10.0.0.0/16")
	}
	return fmt.Appendf(nil, "version: %d\nzones:\n  cluster:\n%sprofiles: [kubernetes]\n", Version, &text), nil
}

// ParseMode reads a policy's mode.
func ParseMode(text string) (policy.Mode, error) {
	return parseChoice("mode", text, policy.Enforce, policy.Audit, policy.Disabled)
}

// ParseFastPath reads the name of a fast path.
func ParseFastPath(text string) (policy.FastPath, error) {
	return parseChoice("fast path", text, policy.TC, policy.XDP, policy.NoFastPath)
}

// ParseFallback reads the name of a fallback.
func ParseFallback(text string) (policy.Fallback, error) {
	return parseChoice("fallback", text, policy.Nftables, policy.NoFallback)
}

func parseChoice[T ~string](what, text string, choices ...T) (T, error) {
	names := make([]string, len(choices))
	for i, choice := range choices {
		if strings.EqualFold(trim(text), string(choice)) {
			return choice, nil
		}
		names[i] = string(choice)
	}
	return "", errors.New(wording.Unknown(what, text, names))
}
