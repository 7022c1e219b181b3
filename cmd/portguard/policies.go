package main

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"portguard/internal/agent"
	"portguard/internal/policy"
	"portguard/internal/policy/config"
	"portguard/internal/state"
	"portguard/internal/wording"
)

func (a *app) node() agent.Node { return agent.Node{StateDir: a.stateDir, BPFFS: a.bpffs} }

// source says which policy the flags name.
func (a *app) source() config.Source {
	return config.Source{Path: a.configPath(), Named: a.config != "", Cluster: a.cluster, Overrides: a.overrides, RelativeTo: a.relativeTo}
}

// filePolicy reads the policy that the flags name, and compiles it with what was last known of the cluster.
func (a *app) filePolicy() (*state.Revision, error) { return a.node().Resolve(a.source()) }

// kernelPolicy returns the policy that the kernel holds, or agent.ErrNothingEnforced.
func (a *app) kernelPolicy(ctx context.Context) (*state.Revision, error) {
	return a.node().KernelPolicy(ctx, a.source())
}

// withClusterFlag lets a command take the smallest policy in place of a file.
func (a *app) withClusterFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().StringArrayVar(&a.cluster, "cluster", nil, "use no file: keep the Kubernetes ports for this comma-separated list of `CIDR`s")
	cmd.PreRunE = func(*cobra.Command, []string) error {
		switch {
		case a.cluster == nil || a.config == "":
		case a.fromVariable["cluster"] == a.fromVariable["config"]:
			return usageError(cmd, errors.New("--cluster stands in for a file, so give either it or --config"))
		case a.fromVariable["cluster"]:
			a.cluster = nil
		default:
			a.config = ""
		}
		return nil
	}
	return cmd
}

// choice is a flag that takes one of a policy setting's values.
type choice[T ~string] struct {
	value *T
	parse func(string) (T, error)
}

func (c choice[T]) Type() string   { return "string" }
func (c choice[T]) String() string { return string(*c.value) }

func (c choice[T]) Set(text string) (err error) {
	*c.value, err = c.parse(text)
	return err
}

// warnAbout prints what a policy has to tell the operator.
func (a *app) warnAbout(ruleset *policy.Ruleset) {
	for _, warning := range ruleset.Warnings {
		a.stderr.Warnf("%s", warning)
	}
	for _, waiting := range ruleset.Waiting {
		a.stderr.Warnf("%s", waiting)
	}
}

// describe sums up a policy in a few words.
func describe(loaded *state.Revision) string {
	auditing := 0
	for _, rule := range loaded.Ruleset.Rules {
		if rule.Mode == policy.Audit {
			auditing++
		}
	}
	text := wording.Plural(len(loaded.Ruleset.Rules), "rule") + " from " + loaded.Origin()
	switch {
	case loaded.Ruleset.Mode == policy.Audit:
		return text + ", in audit mode: nothing is dropped"
	case auditing > 0:
		return fmt.Sprintf("%s, %d of them only auditing", text, auditing)
	}
	return text
}
