// Package policy turns a policy file into a Policy, a Policy and the cluster's facts into a Ruleset,
// and a Ruleset and a packet into a verdict. It knows neither the kernel nor a Kubernetes client.
package policy

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/labels"

	"portguard/internal/addrset"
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

// Policy is a checked policy file with its zone files read. To override a setting, change a copy.
type Policy struct {
	Mode     Mode
	FastPath FastPath
	Fallback Fallback
	// Interfaces holds path.Match patterns for where the fast path attaches; empty means the default.
	Interfaces []string
	// Labels holds this node's labels, which win over those from Kubernetes.
	Labels map[string]string
	// Kubernetes is set if the API adds members to the zones.
	Kubernetes   bool
	HealthChecks []HealthCheck
	// Files holds the resolved paths of the zone files.
	Files    []string
	Warnings []Problem

	start Position
	zones map[string]*zone
	// rules holds the file's own rules, then those of its profiles.
	rules   []*rule
	derived *derivedSets
}

// zone is a zone as the file defines it.
type zone struct {
	name string
	at   Position
	// listed is set if the file says who the members are, even if it says "nobody".
	listed bool
	// members holds the addresses from cidrs and files, with except taken out.
	members   addrset.Set
	except    addrset.Set
	via       []string
	fromNodes string
}

// rule is a rule as the file or a profile defines it.
type rule struct {
	name    string
	at      Position
	profile string
	mode    Mode
	ports   portSet
	// allow is the allow list as written; public, zones and inline are what it means.
	allow  []string
	public bool
	zones  []word
	inline addrset.Set
	// onNodes is nil for a rule that applies everywhere.
	onNodes            labels.Selector
	needsListedMembers bool
}

// Read reads a policy file and its zone files. The error is Problems if they hold mistakes,
// and matches fs.ErrNotExist if the policy file itself is missing.
func Read(path string) (*Policy, error) {
	text, err := readAtMost(path, MaxPolicyBytes)
	if err != nil {
		return nil, err
	}
	return Parse(path, text, nil)
}

// Parse reads the text of the policy file at path. It hands readFile the resolved path of each
// zone file; nil stands for ReadFile. The error is Problems.
func Parse(path string, text []byte, readFile func(path string) ([]byte, error)) (*Policy, error) {
	return new(Cache).Parse(path, text, readFile)
}

// NodeSelectors returns the zones' fromNodes selectors, sorted: the keys of Facts.FromNodes.
func (p *Policy) NodeSelectors() []string {
	var selectors []string
	for _, z := range p.zones {
		if z.fromNodes != "" {
			selectors = append(selectors, z.fromNodes)
		}
	}
	slices.Sort(selectors)
	return slices.Compact(selectors)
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
func ParseMode(text string) (Mode, error) { return parseChoice("mode", text, Enforce, Audit, Disabled) }

// ParseFastPath reads the name of a fast path.
func ParseFastPath(text string) (FastPath, error) {
	return parseChoice("fast path", text, TC, XDP, NoFastPath)
}

// ParseFallback reads the name of a fallback.
func ParseFallback(text string) (Fallback, error) {
	return parseChoice("fallback", text, Nftables, NoFallback)
}

func parseChoice[T ~string](what, text string, choices ...T) (T, error) {
	names := make([]string, len(choices))
	for i, choice := range choices {
		if strings.EqualFold(trim(text), string(choice)) {
			return choice, nil
		}
		names[i] = string(choice)
	}
	return "", errors.New(unknown(what, text, names))
}
