package main

import (
	"cmp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/console"
	"portguard/internal/host"
	"portguard/internal/policy"
	"portguard/internal/state"
	"portguard/internal/wording"
)

// membersShown bounds a zone's members in the table and in JSON; a zone can have a million.
const membersShownInTable, membersShownInJSON = 4, 1000

// longestList bounds the ports and the sources in a row.
const longestList = 8

type checkResult struct {
	Policy   string          `json:"policy"`
	Mode     policy.Mode     `json:"mode"`
	FastPath policy.FastPath `json:"fastPath"`
	Fallback policy.Fallback `json:"fallback"`
	Rules    []ruleResult    `json:"rules"`
	// Elsewhere holds the rules that `onNodes` keeps from this node.
	Elsewhere []ruleResult `json:"elsewhere"`
	// Block holds the zones and addresses under that key.
	Block      []string         `json:"block"`
	Addresses  []string         `json:"addresses"`
	Essentials []string         `json:"essentials"`
	Zones      []zoneResult     `json:"zones"`
	Warnings   []policy.Problem `json:"warnings"`
	Waiting    []string         `json:"waiting"`
	Hints      []string         `json:"hints"`
}

type ruleResult struct {
	Name        string      `json:"name"`
	Mode        policy.Mode `json:"mode"`
	Ports       []string    `json:"ports"`
	Allow       []string    `json:"allow"`
	To          []string    `json:"to,omitempty"`
	Via         []string    `json:"via,omitempty"`
	Rate        string      `json:"rate,omitempty"`
	Reject      bool        `json:"reject,omitempty"`
	Profile     string      `json:"profile,omitempty"`
	OnNodes     string      `json:"onNodes,omitempty"`
	AuditReason string      `json:"auditReason,omitempty"`
	Description string      `json:"description,omitempty"`
}

type zoneResult struct {
	Name     string   `json:"name"`
	Prefixes int      `json:"prefixes"`
	Members  []string `json:"members"`
	Via      []string `json:"via"`
	// From holds the URLs, DNS names and other zones that give it members.
	From        []string `json:"from,omitempty"`
	Description string   `json:"description,omitempty"`
}

func (a *app) checkCommand() *cobra.Command {
	var strict bool
	cmd := &cobra.Command{
		Use:   "check",
		Short: "Validate the policy, and print its resolved rules",
		Long: `Validate the policy, and print the rules and zones as they would be on this node.
It changes nothing and needs no privileges. It does not ask Kubernetes: members of
the cluster are those that were last saved, if they can be read.

The exit status is 2 for a mistake and, with --strict, 1 for a warning.`,
		Example: `  portguard check --config new.yaml
  portguard check --config new.yaml --strict`,
		Args: noArguments,
		RunE: func(*cobra.Command, []string) error {
			loaded, err := a.filePolicy()
			if err != nil {
				return err
			}
			result := newCheckResult(loaded)
			a.warnInCheck(loaded)
			for _, warning := range hostWarnings(loaded.Ruleset) {
				a.stderr.Warnf("%s", warning)
				result.Warnings = append(result.Warnings, warning)
			}
			warned := len(result.Warnings)+len(result.Waiting) > 0
			return cmp.Or(a.show(result, func() { a.printCheck(loaded, result) }), noIf(strict && warned))
		},
	}
	cmd.Flags().BoolVar(&strict, "strict", false, "exit with status 1 if there is any warning")
	cmd.Flags().StringVar(&a.relativeTo, "relative-to", "", "the `DIR` in which the file's relative paths start, if it is a copy that lies elsewhere")
	return a.withClusterFlag(a.withOutputFlag(cmd))
}

// warnInCheck sums up in one line what only follows from check's not asking Kubernetes.
func (a *app) warnInCheck(loaded *state.Revision) {
	rs := loaded.Ruleset
	if len(loaded.Facts.Zones) > 0 || len(rs.Waiting) == 0 {
		a.warnAbout(rs)
		return
	}
	for _, warning := range rs.Warnings {
		if !warning.UntilKnown {
			a.stderr.Warnf("%s", warning)
		}
	}
	a.stderr.Warnf("no members of the cluster are saved here, and `check` does not ask Kubernetes: the rules that need them only audit until it answers")
}

// hostWarnings are no mistakes, because the file may be meant for another machine.
func hostWarnings(ruleset *policy.Ruleset) []policy.Problem {
	snapshot, err := host.Read()
	if err != nil {
		return nil
	}
	warnings := interfaceWarnings(ruleset, snapshot)
	if err := snapshot.Check(ruleset); err != nil {
		warnings = append(warnings, policy.Problem{Message: "this host would refuse the policy: " + err.Error()})
	}
	return warnings
}

func interfaceWarnings(ruleset *policy.Ruleset, snapshot *host.Snapshot) []policy.Problem {
	warnings := advise.ViaWarnings(ruleset, snapshot)
	for _, message := range snapshot.UnmatchedVia(ruleset) {
		warnings = append(warnings, policy.Problem{Message: message})
	}
	return warnings
}

func newCheckResult(loaded *state.Revision) checkResult {
	rs := loaded.Ruleset
	result := checkResult{
		Policy: loaded.Origin(), Mode: rs.Mode, FastPath: rs.FastPath, Fallback: rs.Fallback, Rules: ruleResults(rs.Rules),
		Elsewhere: ruleResults(rs.Elsewhere), Zones: []zoneResult{}, Warnings: orEmpty(slices.Clone(rs.Warnings)), Waiting: orEmpty(rs.Waiting), Hints: orEmpty(rs.Hints),
	}
	result.Block, result.Addresses, result.Essentials = []string{}, policy.AddressTexts(rs.Addresses), []string{}
	if rs.Block != nil {
		result.Block = orEmpty(rs.Block.Allow)
	}
	for _, essential := range rs.Essentials() {
		result.Essentials = append(result.Essentials, essential.Name)
	}
	for _, zone := range rs.Zones {
		shown := zoneResult{Name: zone.Name, Members: []string{}, Via: orEmpty(zone.Via), From: zone.From, Description: zone.Description}
		for prefix := range zone.Members.Prefixes() {
			if shown.Prefixes++; shown.Prefixes <= membersShownInJSON {
				shown.Members = append(shown.Members, prefix.String())
			}
		}
		result.Zones = append(result.Zones, shown)
	}
	return result
}

func ruleResults(rules []policy.Rule) []ruleResult {
	results := []ruleResult{}
	for _, rule := range rules {
		results = append(results, ruleResult{
			rule.Name, rule.Mode, rule.Ports.Texts(), orEmpty(rule.Allow), policy.AddressTexts(rule.To), rule.Via, rule.Rate.String(), rule.Reject,
			rule.Profile, rule.OnNodes, rule.AuditReason, rule.Description,
		})
	}
	return results
}

func (a *app) printCheck(loaded *state.Revision, result checkResult) {
	if loaded.Disabled() {
		a.stdout.Linef("Valid. The mode is disabled: no port would be guarded.")
		return
	}
	a.printRulesAndZones(result, longestList, membersShownInTable)
	for _, hint := range result.Hints {
		a.stdout.Linef("\nHint: %s", hint)
	}
	a.stdout.Linef("\nValid: %s. Fast path %s, fallback %s.", describe(loaded), result.FastPath, result.Fallback)
}

func (a *app) printRulesAndZones(result checkResult, mostInRule, mostInZone int) {
	a.printRules(result.Rules, mostInRule)
	a.stdout.Linef("")
	if len(result.Block) > 0 {
		a.stdout.Linef("Blocked on every port: %s", wording.Abridge(result.Block, len(result.Block), mostInRule, ""))
	}
	if len(result.Addresses) > 0 {
		a.stdout.Linef("Also judged as this node's: %s", wording.Abridge(result.Addresses, len(result.Addresses), mostInRule, ""))
	}
	a.stdout.Linef("Essentials, which always pass: %s", strings.Join(result.Essentials, "; "))
	if len(result.Elsewhere) > 0 {
		elsewhere := console.NewTable("NOT ON THIS NODE", "PORTS", "ONLY ON")
		for _, rule := range result.Elsewhere {
			elsewhere.Add(rule.Name, wording.Abridge(rule.Ports, len(rule.Ports), longestList, "none"), rule.OnNodes)
		}
		a.stdout.Linef("")
		a.stdout.Table(elsewhere)
	}
	if len(result.Zones) > 0 {
		zones := console.NewTable("ZONE", "MEMBERS", "VIA", "FROM", "DESCRIPTION")
		for _, zone := range result.Zones {
			zones.Add(zone.Name, wording.Abridge(zone.Members, zone.Prefixes, mostInZone, "none"), strings.Join(zone.Via, ", "),
				wording.Abridge(zone.From, len(zone.From), mostInZone, ""), zone.Description)
		}
		a.stdout.Linef("")
		a.stdout.Table(zones.WithoutEmpty(2))
	}
}

// unnamedPorts stands in a table for the default's ports, which are a long list of gaps.
const unnamedPorts = "all that no rule names"

func (a *app) printRules(rules []ruleResult, most int) {
	t := console.NewTable("RULE", "MODE", "PORTS", "ALLOW", "ONLY TO", "ONLY VIA", "RATE", "ACTION", "DESCRIPTION")
	for _, rule := range rules {
		ports, action := wording.Abridge(rule.Ports, len(rule.Ports), most, "none left by earlier rules"), ""
		if rule.Name == policy.DefaultRule {
			ports = unnamedPorts
		}
		if rule.Reject {
			action = "reject"
		}
		t.Add(rule.Name, modeCell(rule.Mode), ports, wording.Abridge(rule.Allow, len(rule.Allow), most, "only localhost"),
			wording.Abridge(rule.To, len(rule.To), most, ""), strings.Join(rule.Via, ", "), rule.Rate, action, rule.Description)
	}
	a.stdout.Table(t.WithoutEmpty(4))
}
