package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"portguard/internal/advise"
	"portguard/internal/agent"
	"portguard/internal/console"
	"portguard/internal/host"
	"portguard/internal/inventory"
	"portguard/internal/members/kube"
	"portguard/internal/policy"
	"portguard/internal/state"
	"portguard/internal/wording"
)

type planResult struct {
	// Changed is set if Changes or Settings lists anything.
	Changed  bool             `json:"changed"`
	Changes  []policy.Change  `json:"changes"`
	Settings []string         `json:"settings"`
	Cuts     []inventory.Cut  `json:"cuts"`
	Warnings []policy.Problem `json:"warnings"`
	Notes    []string         `json:"notes"`
}

func (a *app) planCommand() *cobra.Command {
	var cluster kube.Options
	cmd := &cobra.Command{
		Use:   "plan",
		Short: "Show what a policy would change, and which connections it would cut",
		Long: `Compare a policy with the one in the kernel: the ports that it would guard or open,
the sources that would gain or lose access, and the live connections that it would cut.
It changes nothing.

The exit status is 1 if a connection would be cut.`,
		Example: `  sudo portguard plan --config new.yaml
  sudo portguard plan --mode enforce`,
		Args: noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			result, err := a.plan(cmd.Context(), cluster)
			if err != nil {
				return err
			}
			return cmp.Or(a.show(result, func() { a.printPlan(result) }), noIf(len(result.Cuts) > 0))
		},
	}
	addMemberFlags(cmd, &cluster)
	return a.withClusterFlag(a.withOutputFlag(cmd))
}

// policyToPlan asks Kubernetes and the feeds, as apply would, unless the saved members will do.
func (a *app) policyToPlan(ctx context.Context, cluster kube.Options) (loaded *state.Revision, notes []string, err error) {
	if loaded, err = a.filePolicy(); err != nil || len(loaded.Ruleset.Waiting)+len(loaded.Policy.Feeds()) == 0 && cluster.Kubeconfig == "" {
		return loaded, nil, err
	}
	if loaded.Policy.Kubernetes {
		a.stderr.Linef("Asking Kubernetes for the members of the cluster...")
	}
	in, unanswered := agent.AskForMembers(ctx, loaded.Policy, loaded.Facts, cluster, false)
	fresh, err := state.Resolve(&loaded.Request, in.Facts)
	if failure := cmp.Or(err, unanswered); failure != nil {
		notes = append(notes, "only saved members of the cluster are known: "+failure.Error())
	}
	if loaded = cmp.Or(fresh, loaded); len(loaded.Ruleset.Waiting) > 0 {
		notes = append(notes, "rules that wait for Kubernetes count as auditing here; they will enforce, and may cut more, once it answers; "+
			"until then `apply` holds a change that would open an enforced port")
	}
	return loaded, notes, ctx.Err()
}

func (a *app) plan(ctx context.Context, cluster kube.Options) (*planResult, error) {
	after, notes, err := a.policyToPlan(ctx, cluster)
	if err != nil {
		return nil, err
	}
	before := noPolicy
	if loaded, err := a.kernelPolicy(ctx); err == nil {
		before = loaded.Ruleset
	} else if !errors.Is(err, agent.ErrNothingEnforced) {
		return nil, fmt.Errorf("cannot read the policy in the kernel, to compare with: %w", err)
	}
	snapshot, err := host.Read()
	if err != nil {
		return nil, err
	}
	if err := snapshot.Check(after.Ruleset); err != nil {
		return nil, err
	}
	cuts, unseen, err := a.node().Cuts(before, after.Ruleset, snapshot, a.getenv("SSH_CONNECTION"))
	if err != nil {
		return nil, err
	}
	result := &planResult{
		Changes: policy.Compare(before, after.Ruleset), Settings: advise.SettingChanges(before, after.Ruleset),
		Cuts: cuts, Notes: orEmpty(append(notes, unseen...)),
		Warnings: orEmpty(slices.Concat(after.Ruleset.Warnings, interfaceWarnings(after.Ruleset, snapshot))),
	}
	result.Changed = len(result.Changes)+len(result.Settings) > 0
	a.warnEach(slices.Concat(wording.Strings(result.Warnings), result.Notes))
	return result, nil
}

func (a *app) printPlan(result *planResult) {
	if len(result.Changes) == 0 {
		a.stdout.Linef("No port or source changes.")
	} else {
		t := console.NewTable("PORTS", "RULE", "CHANGE")
		for _, change := range result.Changes {
			ports, rule := wording.Abridge(change.Ports, len(change.Ports), 4, "-"), cmp.Or(change.After.Rule, change.Before.Rule)
			if rule == policy.DefaultRule && len(change.Ports) > 4 {
				ports = unnamedPorts
			}
			if change.OfPods {
				ports += " of other nodes, for pods"
			}
			if where := cmp.Or(change.After.Where, change.Before.Where); where != "" {
				ports += " " + where
			}
			for _, effect := range effectsOf(change) {
				t.Add(ports, rule, effect)
				ports, rule = "", ""
			}
		}
		a.stdout.Table(t)
	}
	for _, setting := range result.Settings {
		a.stdout.Linef("%s", setting)
	}
	a.stdout.Linef("")
	a.printCuts(result.Cuts)
}

func effectsOf(change policy.Change) []console.Cell {
	switch cmp.Or(change.After.Rule, change.Before.Rule) {
	case policy.BlockedRule:
		return effectsOfBlock(change)
	case policy.AddressesRule:
		if change.After.Rule == "" {
			return []console.Cell{{Text: "no longer judged by the rules", Colour: console.Red}}
		}
		return []console.Cell{{Text: "now judged by the rules", Colour: console.Green}}
	}
	var effects []console.Cell
	allowed := wording.Abridge(change.After.Allow, len(change.After.Allow), 4, "localhost")
	switch before, after := change.Before.State, change.After.State; {
	case before == after:
	case after == policy.PortEnforced:
		effects = append(effects, console.Green.Cell("closed to all but "+allowed))
	case before == policy.PortEnforced && after == policy.PortAudited:
		effects = append(effects, console.Red.Cell("opened to anyone, and audited"))
	case before == policy.PortEnforced:
		effects = append(effects, console.Red.Cell("opened to anyone"))
	case after == policy.PortAudited:
		effects = append(effects, console.Plain.Cell("still open; audited for all but "+allowed))
	default:
		effects = append(effects, console.Plain.Cell("still open; no longer audited"))
	}
	for _, sources := range change.Gained {
		effects = append(effects, console.Yellow.Cell("now allows "+sourcesText(sources)))
	}
	for _, sources := range change.Lost {
		effects = append(effects, console.Yellow.Cell("no longer allows "+sourcesText(sources)))
	}
	if before, after := change.Before, change.After; before.Rate != after.Rate {
		effects = append(effects, console.Yellow.Cell(fmt.Sprintf("rate: %s -> %s", cmp.Or(before.Rate, "none"), cmp.Or(after.Rate, "none"))))
	}
	if actions := map[bool]string{false: "drop", true: "reject"}; change.Before.Reject != change.After.Reject && change.After.State != policy.PortOpen {
		effects = append(effects, console.Plain.Cell(fmt.Sprintf("action: %s -> %s", actions[change.Before.Reject], actions[change.After.Reject])))
	}
	return effects
}

func effectsOfBlock(change policy.Change) (effects []console.Cell) {
	switch before, after := change.Before.State, change.After.State; {
	case after == policy.PortAudited:
		effects = append(effects, console.Plain.Cell("only audits"))
	case before == policy.PortAudited && after == policy.PortEnforced:
		effects = append(effects, console.Green.Cell("now drops"))
	case before != after && len(change.Lost)+len(change.Gained) == 0:
		effects = append(effects, console.Plain.Cell("holds nobody"))
	}
	for _, sources := range change.Lost {
		effects = append(effects, console.Green.Cell("now blocks "+sourcesText(sources)))
	}
	for _, sources := range change.Gained {
		effects = append(effects, console.Yellow.Cell("no longer blocks "+sourcesText(sources)))
	}
	return effects
}

func sourcesText(sources policy.Sources) string {
	const shown = 3
	text := wording.Abridge(wording.Strings(sources.Prefixes[:min(shown, len(sources.Prefixes))]), len(sources.Prefixes), shown, "")
	if len(sources.Via) > 0 {
		return text + " via " + strings.Join(sources.Via, ", ")
	}
	return text
}

func (a *app) printCuts(cuts []inventory.Cut) {
	const shown = 40
	if len(cuts) == 0 {
		a.stdout.Linef("No live connection would be cut.")
		return
	}
	a.stdout.Linef("%s would be cut:\n", a.stdout.Paint(console.Red, wording.Plural(len(cuts), "live connection")))
	t := console.NewTable("PEER", "INTERFACE", "PORT", "PROCESS", "RULE")
	for _, cut := range cuts[:min(shown, len(cuts))] {
		var forwardsTo []string
		if cut.ForwardedTo.IsValid() {
			forwardsTo = []string{cut.ForwardedTo.String()}
		}
		t.Add(endpointText(cut.Peer.Addr(), cut.Peer.Port()), cmp.Or(cut.Interface, "-"), cut.Port, ownerText(cut.Process, forwardsTo), cut.Rule)
	}
	a.stdout.Table(t)
	if len(cuts) > shown {
		a.stdout.Linef("and %d more; -o json lists them all", len(cuts)-shown)
	}
	if i := slices.IndexFunc(cuts, func(cut inventory.Cut) bool { return cut.SSH }); i >= 0 {
		a.stdout.Linef("\n%s Rule %q drops %s: %s, or `portguard apply` will refuse.",
			a.stdout.Paint(console.Red, "That includes SSH."), cuts[i].Rule, cuts[i].Peer.Addr(), cuts[i].Remedy())
	}
}
