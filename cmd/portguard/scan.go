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

	"portguard/internal/addrset"
	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/console"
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
	// Addresses is the line with which the policy would judge the unjudged ports, if there are any.
	Addresses string `json:"addresses"`
	// Firewalls names the others that are active, and may drop what the policy allows.
	Firewalls []string `json:"firewalls"`
	Notes     []string `json:"notes"`

	judge scanPolicy
}

func (a *app) scanCommand() *cobra.Command {
	return a.withClusterFlag(a.withOutputFlag(&cobra.Command{
		Use:   "scan",
		Short: "List what is listening, and who can reach it",
		Long: `List every listening socket and every way in that NAT makes, and say who can reach
it under the policy in the kernel, or the one given with --config or --cluster.
It names other firewalls that are active, but does not judge their rules. It changes nothing.

The exit status is 1 if a private service is open to anyone, or NAT leads past a rule.`,
		Example: `  sudo portguard scan
  sudo portguard scan --config new.yaml -o json`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			result, err := a.scan(cmd.Context())
			if err != nil {
				return err
			}
			a.warnEach(result.Notes)
			if err := a.show(result, func() { a.printScan(result) }); err != nil {
				return err
			}
			if err := result.judge.unreadable; err != nil {
				return fmt.Errorf("cannot tell who can reach these ports: %w\nto judge a file instead of the kernel, use --config", err)
			}
			return noIf(result.Exposed > 0)
		},
	}))
}

func (a *app) scan(ctx context.Context) (*scanResult, error) {
	snapshot, err := host.Read()
	if err != nil {
		return nil, err
	}
	judge, err := a.policyToScan(ctx, snapshot)
	if err != nil {
		return nil, err
	}
	h, notes, err := advise.ReadHost(snapshot)
	if err != nil {
		return nil, err
	}
	firewalls, unseen := inventory.OtherFirewalls()
	ports := advise.Scan(h, judge.ruleset)
	return &scanResult{
		Policy: judge.kind, Exposed: advise.CountExposed(ports), Ports: ports, Addresses: advise.AddressesLine(ports, judge.ruleset),
		Firewalls: orEmpty(firewalls), Notes: orEmpty(slices.Concat(notes, unseen, judge.notes)), judge: judge,
	}, nil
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

func (a *app) printScan(result *scanResult) {
	a.stdout.Linef("%s\n", result.judge.heading)
	if len(result.Ports) == 0 {
		a.stdout.Linef("Nothing is listening.")
	} else {
		t := console.NewTable("PORT", "ADDRESS", "PROCESS", "SERVICE", "RULE", "REACHABLE BY")
		for _, port := range result.Ports {
			owner := ownerText(port.Process, port.ForwardsTo)
			if port.Origin != inventory.FromSocket {
				owner = strings.TrimSuffix(strings.ToUpper(string(port.Origin))+" "+owner, " -")
			}
			t.Add(port.Port, addressesText(port), owner, cmp.Or(port.Service, "-"), cmp.Or(port.Rule, "-"), reachCell(port))
		}
		a.stdout.Table(t)
		if result.Policy != "unknown" {
			a.stdout.Linef("\n%s", scanAdvice(result))
		}
	}
	a.printWaysRound(result)
	if len(result.Firewalls) > 0 {
		a.stdout.Linef("\n%s %s. It may drop what portguard allows.", a.stdout.Paint(console.Yellow, "Another firewall is active:"), wording.Enumerate(result.Firewalls, "and"))
	}
}

// printWaysRound says how to close what NAT lets past the rules.
func (a *app) printWaysRound(result *scanResult) {
	if result.Addresses != "" {
		a.stdout.Linef("\nNAT takes in addresses that no interface has. For the rules to apply there, put this in the policy:\n  %s", result.Addresses)
	}
	var loose []string
	for _, port := range result.Ports {
		if port.AnyAddress && (port.Reach == advise.ByZones || port.Reach == advise.ByLocalhost) && !slices.Contains(loose, port.Port) {
			loose = append(loose, port.Port)
		}
	}
	if len(loose) > 0 {
		a.stdout.Linef("\nNAT takes %s whatever the destination, so a neighbour who routes another address here passes unjudged.\n"+
			"To stop that, add this to the NAT rule: `fib daddr type local`, or with iptables `-m addrtype --dst-type LOCAL`.", wording.Abridge(loose, len(loose), longestList, ""))
	}
}

func addressesText(port advise.Port) string {
	texts := slices.Concat(wording.Strings(port.Addresses), policy.AddressTexts(addrset.Of(port.Routed...)))
	text := wording.Abridge(texts, len(texts), 2, "-")
	if slices.Contains(port.Addresses, netip.IPv4Unspecified()) && slices.Contains(port.Addresses, netip.IPv6Unspecified()) {
		text = "*"
	}
	if len(port.Via) > 0 {
		text += " via " + wording.Abridge(port.Via, len(port.Via), 2, "")
	}
	return text
}

func reachCell(port advise.Port) console.Cell {
	c := console.Green.Cell(string(port.Reach))
	switch port.Reach {
	case advise.ByZones:
		c.Text = wording.Abridge(port.Allow, len(port.Allow), 4, "-")
	case advise.ByInterfaces:
		c = console.Plain.Cell("anyone on those interfaces")
	case advise.ByAnyone, advise.ByUnknown:
		c.Colour = console.Plain
	}
	switch {
	case port.AuditOnly:
		c.Text += " (the rule only audits)"
	case port.Unjudged:
		c.Text += " (not in `addresses`)"
	case port.Rate != "" && port.Reach != advise.ByLocalhost:
		c.Text += ", at " + port.Rate
	}
	if port.Exposed {
		c = console.Red.Cell("EXPOSED: " + c.Text)
	}
	return c
}

func scanAdvice(result *scanResult) string {
	found := "Open to anyone: " + wording.Plural(result.Exposed, "private port") + "."
	switch {
	case result.Exposed == 0:
		return "No well-known private port is open to anyone."
	case result.Policy == "none":
		return found + " Write a policy with `portguard init`, or load yours with `portguard apply`."
	case slices.ContainsFunc(result.Ports, func(p advise.Port) bool { return p.Exposed && !p.AuditOnly && !p.Unjudged }):
		return found + " Add a rule or a profile that keeps outsiders away."
	case slices.ContainsFunc(result.Ports, func(p advise.Port) bool { return p.Exposed && p.AuditOnly }):
		return found + " See who would be dropped with `portguard suggest`, then enforce."
	}
	return found
}
