package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/loader"
	"portguard/internal/policy"
	"portguard/internal/wording"
)

type scanResult struct {
	// Policy is "kernel", "file", "none" or "unknown".
	Policy  string        `json:"policy"`
	Exposed int           `json:"exposed"`
	Ports   []advise.Port `json:"ports"`
	Notes   []string      `json:"notes"`
}

func (a *app) scanCommand() *cobra.Command {
	return a.withClusterFlag(a.withOutputFlag(&cobra.Command{
		Use:   "scan",
		Short: "List what is listening, and who can reach it",
		Long: `List every listening socket and every port that DNAT publishes, and say who can
reach it under the policy in the kernel, or the one given with --config or --cluster.
Other firewalls are not taken into account. It changes nothing.

The exit status is 1 if a well-known private port is open to anyone.`,
		Example: `  sudo portguard scan
  sudo portguard scan --config new.yaml -o json`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error { return a.scan(cmd.Context()) },
	}))
}

func (a *app) scan(ctx context.Context) error {
	snapshot, err := host.Read()
	if err != nil {
		return err
	}
	judge, err := a.policyToScan(ctx, snapshot)
	if err != nil {
		return err
	}
	listeners, notes, err := inventory.Listeners(snapshot)
	if err != nil {
		return err
	}
	result := scanResult{Policy: judge.kind, Ports: advise.Scan(listeners, judge.ruleset), Notes: orEmpty(append(notes, judge.notes...))}
	result.Exposed = advise.CountExposed(result.Ports)
	a.warnEach(result.Notes)
	if err := a.show(result, func() { a.printScan(result, judge.heading) }); err != nil {
		return err
	}
	if judge.unreadable != nil {
		return fmt.Errorf("cannot tell who can reach these ports: %w\nto judge a file instead of the kernel, use --config", judge.unreadable)
	}
	return noIf(result.Exposed > 0)
}

// scanPolicy is what scan judges by. Its ruleset is nil if the kernel's policy is unreadable.
type scanPolicy struct {
	kind, heading string
	ruleset       *policy.Ruleset
	notes         []string
	unreadable    error
}

func (a *app) policyToScan(ctx context.Context, snapshot *host.Snapshot) (scanPolicy, error) {
	if a.namesPolicy() {
		loaded, err := a.filePolicy()
		if err != nil {
			return scanPolicy{}, err
		}
		a.warnAbout(loaded.Ruleset)
		return scanPolicy{kind: "file", heading: "If applied: " + describe(loaded) + ".", ruleset: loaded.Ruleset}, nil
	}
	loaded, err := a.kernelPolicy(ctx)
	if errors.Is(err, agent.ErrNothingEnforced) {
		return scanPolicy{kind: "none", heading: "No policy is in the kernel.", ruleset: noPolicy}, nil
	}
	var gaps []string
	if err == nil {
		gaps, err = a.verifyGuard(loaded.Ruleset, snapshot)
	}
	if err != nil {
		return scanPolicy{kind: "unknown", heading: "The policy in the kernel is unknown.", unreadable: err}, nil //nolint:nilerr // Reported after the table.
	}
	return scanPolicy{kind: "kernel", heading: "In the kernel: " + describe(loaded) + ".", ruleset: loaded.Ruleset, notes: gaps}, nil
}

// verifyGuard fails if the guard is damaged, and returns the gaps through which a guarded port can be reached.
func (a *app) verifyGuard(ruleset *policy.Ruleset, snapshot *host.Snapshot) ([]string, error) {
	guard, err := loader.New(a.bpffs)
	if err != nil {
		return nil, err
	}
	defer guard.Close()
	status, err := guard.Status(ruleset, snapshot)
	if err != nil {
		return nil, err
	}
	if !status.Enforcing {
		return nil, errors.New("the guard in the kernel is damaged; see `portguard status`, and repair it with `portguard restore`")
	}
	var gaps []string
	for _, gap := range status.Gaps {
		if gap.Name == "unguarded-interfaces" || gap.Name == "local-pods" || gap.Name == "behind-filter" {
			gaps = append(gaps, gap.Detail)
		}
	}
	return gaps, nil
}

func (a *app) printScan(result scanResult, heading string) {
	a.stdout.linef("%s\n", heading)
	if len(result.Ports) == 0 {
		a.stdout.linef("Nothing is listening.")
		return
	}
	t := newTable("PORT", "ADDRESS", "PROCESS", "SERVICE", "RULE", "REACHABLE BY")
	for _, port := range result.Ports {
		owner := ownerText(port.Process, port.ForwardsTo)
		if port.Origin != inventory.FromSocket {
			owner = strings.TrimSuffix(strings.ToUpper(string(port.Origin))+" "+owner, " -")
		}
		t.add(port.Port, addressesText(port.Addresses), owner, cmp.Or(port.Service, "-"), cmp.Or(port.Rule, "-"), reachCell(port))
	}
	a.stdout.table(t)
	if result.Policy != "unknown" {
		a.stdout.linef("\n%s", scanAdvice(result))
	}
}

func addressesText(addresses []netip.Addr) string {
	if slices.Contains(addresses, netip.IPv4Unspecified()) && slices.Contains(addresses, netip.IPv6Unspecified()) {
		return "*"
	}
	return wording.Abridge(wording.Strings(addresses), len(addresses), 2, "-")
}

func reachCell(port advise.Port) cell {
	c := cell{string(port.Reach), green}
	switch port.Reach {
	case advise.ByZones:
		c.text = wording.Abridge(port.Allow, len(port.Allow), 4, "-")
	case advise.ByAnyone, advise.ByUnknown:
		c.colour = plain
	}
	if port.AuditOnly {
		c.text += " (the rule only audits)"
	}
	if port.Exposed {
		c = cell{"EXPOSED: " + c.text, red}
	}
	return c
}

func scanAdvice(result scanResult) string {
	found := "Open to anyone: " + plural(result.Exposed, "private port") + ". "
	switch {
	case result.Exposed == 0:
		return "No well-known private port is open to anyone."
	case result.Policy == "none":
		return found + "Write a policy with `portguard init`, or load yours with `portguard apply`."
	case slices.ContainsFunc(result.Ports, func(p advise.Port) bool { return p.Exposed && !p.AuditOnly }):
		return found + "Add a rule or a profile that keeps outsiders away."
	}
	return found + "See who would be dropped with `portguard suggest`, then enforce."
}
