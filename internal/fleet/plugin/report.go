package plugin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/console"
	"portguard/internal/fleet"
	"portguard/internal/wording"
)

func (a *app) statusCommand() *cobra.Command {
	return a.merging(fleet.PartStatus, &cobra.Command{
		Use:     "status [NODE...]",
		Short:   "Show which nodes are not guarded, or not in sync",
		Long:    "Show which nodes are not guarded, or not in sync, and why. The exit status is 1 if there is one.",
		Example: "  kubectl portguard status\n  kubectl portguard status -l node-role.kubernetes.io/control-plane -o wide",
	})
}

func (a *app) scanCommand() *cobra.Command {
	return a.merging(fleet.PartPorts, &cobra.Command{
		Use:     "scan [NODE...]",
		Short:   "Show which ports are exposed, and on which nodes",
		Long:    "List the ports that answer beyond localhost, who can reach them, and on which nodes.\nThe exit status is 1 if a private one is open to anyone.",
		Example: "  kubectl portguard scan\n  kubectl portguard scan worker-1 -o json",
	})
}

func (a *app) dropsCommand() *cobra.Command {
	return a.merging(fleet.PartDrops, &cobra.Command{
		Use:     "drops [NODE...]",
		Short:   "Show who was dropped or audited, by rule",
		Example: "  kubectl portguard drops --since 12h\n  kubectl portguard drops --rule kubernetes/kubelet",
	})
}

func (a *app) suggestCommand() *cobra.Command {
	return a.merging(fleet.PartSuggestions, &cobra.Command{
		Use:     "suggest [NODE...]",
		Short:   "Show whom the policy keeps out, and the entries that would admit them",
		Long:    "Show whom the policy keeps out, and the entries that would admit them.\nThe exit status is 1 if it names someone.",
		Example: "  kubectl portguard suggest --since 7d",
	})
}

func (a *app) reportCommand() *cobra.Command {
	return a.merging(fleet.Whole, &cobra.Command{
		Use:   "report [NODE...]",
		Short: "Show all of status, scan, drops and suggest, or write them as a web page",
		Long: `Show all of status, scan, drops and suggest. With -o html it writes one page that loads
nothing from elsewhere. With -f it merges the files of "portguard snapshot", and asks no cluster.
The exit status is 1 if a node is not guarded or not in sync, or a private port is exposed.`,
		Example: "  kubectl portguard report -o html > report.html\n  kubectl portguard report -f snapshots/",
	})
}

// question is what a merging command's flags ask for.
type question struct {
	fleet.Options
	since time.Duration
	rule  string
	files []string
}

// merging makes a command that gathers snapshots, and shows a part of their report.
func (a *app) merging(part fleet.Part, cmd *cobra.Command) *cobra.Command {
	q := question{Options: fleet.Options{Part: part, Top: 1}}
	var format fleet.Format
	formats := []string{fleet.Wide, fleet.JSON, fleet.YAML}
	if part&(fleet.PartDrops|fleet.PartSuggestions) != 0 {
		cmd.Flags().IntVar(&q.Top, "top", fleet.DefaultTop, "show each rule's `N` busiest sources; 0 shows all")
		cmd.Flags().Var(console.Span{Value: &q.since}, "since", "show only sources last seen within this `TIME`, such as 12h or 7d")
		cmd.Flags().StringVar(&q.rule, "rule", "", "show only the sources of the rule with this `NAME`")
	}
	if part == fleet.Whole {
		formats = append(formats, fleet.HTML)
		cmd.Flags().StringArrayVarP(&q.files, "filename", "f", nil, "merge the snapshots in this `FILE` or directory, or - for stdin")
	}
	format.AddFlag(cmd, formats...)
	cmd.RunE = func(cmd *cobra.Command, nodes []string) error {
		merger := fleet.NewMerger()
		switch {
		case q.Top < 0:
			return usageError(cmd, errors.New("--top must be 0 or more"))
		case q.files != nil && (len(nodes) > 0 || a.selector != "" || q.since != 0 || q.rule != ""):
			return usageError(cmd, errors.New("-f takes whole snapshots, so give each file its own -f, and no node, -l, --since or --rule"))
		case q.files != nil:
			merger.AddFiles(q.files, a.stdin)
		default:
			if err := a.gather(cmd.Context(), nodes, &q, merger); err != nil {
				return err
			}
		}
		return merger.Report(q.Options).Write(a.stdout, &format)
	}
	return cmd
}

func (a *app) gather(ctx context.Context, nodes []string, q *question, merger *fleet.Merger) error {
	c, err := a.connect(ctx, nodes)
	if err != nil {
		return err
	}
	args := []string{"snapshot", "--top=" + strconv.Itoa(q.Top)}
	if q.since > 0 {
		args = append(args, "--since="+q.since.String())
	}
	rules := map[string]bool{}
	askAll(a, c, func(n *node) (*fleet.Snapshot, error) {
		text, err := a.ask(ctx, c, n, args...)
		if err != nil {
			return nil, err
		}
		snapshot, err := fleet.Parse(text)
		if err != nil {
			return nil, fmt.Errorf("its answer is refused: %w", err)
		}
		return snapshot, nil
	}, func(n *node, snapshot *fleet.Snapshot, err error) {
		if err != nil {
			merger.AddSilent(n.name, silence(err), err)
			return
		}
		snapshot.Node = n.name // so that no node speaks for another
		snapshot.Rules = slices.DeleteFunc(snapshot.Rules, func(rule fleet.Rule) bool {
			rules[rule.Name] = true
			return q.rule != "" && rule.Name != q.rule
		})
		merger.Add(snapshot, "")
	})
	if q.rule != "" && len(rules) > 0 && !rules[q.rule] {
		return errors.New(wording.Unknown("rule", q.rule, slices.Sorted(maps.Keys(rules))))
	}
	names := a.newDirectory(c)
	q.Name = func(s fleet.Source) string { return names.name(ctx, s.Address, s.Last) }
	return nil
}
