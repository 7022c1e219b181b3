package main

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"portguard/internal/members/kube"
	"portguard/internal/server"
	"portguard/internal/uninstall"
	"portguard/internal/wording"
)

// uninstallCommand is hidden because the Helm chart's hook and the DaemonSet's pods run it.
func (a *app) uninstallCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "uninstall",
		Short:   "Take the guard off the nodes of a Kubernetes cluster",
		Example: "  portguard uninstall cluster --kubeconfig ~/.kube/config",
		Hidden:  true,
	}
	cmd.AddCommand(a.uninstallClusterCommand(), a.uninstallNodeCommand())
	return cmd
}

func (a *app) uninstallClusterCommand() *cobra.Command {
	var set uninstall.DaemonSet
	var kubeconfig string
	var timeout time.Duration
	cmd := &cobra.Command{
		Use:     "cluster",
		Short:   "Turn the DaemonSet to clean-up, and name the nodes that do not confirm",
		Example: "  portguard uninstall cluster --kubeconfig ~/.kube/config",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if set.API, err = uninstall.Connect(kubeconfig); err != nil {
				return err
			}
			report, err := set.CleanUp(cmd.Context(), timeout, a.stdout)
			if err != nil {
				return fmt.Errorf("%w; nodes may still be guarded: put that right and uninstall again, "+
					"or leave them as they are with `helm uninstall --no-hooks`", err)
			}
			return a.printCleanUp(report)
		},
	}
	cmd.Flags().StringVar(&kubeconfig, "kubeconfig", "", "the `FILE` with which to reach Kubernetes (default: the pod's service account)")
	cmd.Flags().StringVar(&set.Namespace, "namespace", "kube-system", "the DaemonSet's `NAMESPACE`")
	cmd.Flags().StringVar(&set.Name, "daemonset", "portguard", "the DaemonSet's `NAME`")
	cmd.Flags().DurationVar(&timeout, "timeout", 4*time.Minute, "the `TIME` to wait for the nodes")
	return cmd
}

func (a *app) printCleanUp(report uninstall.Report) error {
	a.stdout.Linef("Clean: %d of %s.", report.Clean, wording.Plural(report.Nodes, "node"))
	if report.Done {
		return nil
	}
	a.stdout.Linef("Not confirmed:")
	for _, node := range slices.Sorted(maps.Keys(report.Unconfirmed)) {
		a.stdout.Linef("  %s: %s", node, wording.Escape(report.Unconfirmed[node]))
	}
	a.stdout.Linef("The clean nodes are OPEN. The DaemonSet stays, and cleans each of the others when it can. To go on:")
	a.stdout.Linef("  - bring the node back, or `kubectl delete node NAME` if it is gone for good; then uninstall again;")
	a.stdout.Linef("  - or finish with `helm uninstall --no-hooks`, and later run `portguard remove` on the node.")
	return errNo
}

// uninstallNodeCommand reads the same variables as run, so that a pod needs only other arguments.
func (a *app) uninstallNodeCommand() *cobra.Command {
	var serve server.Options
	var cluster kube.Options
	var bootUnit bootUnitFlags
	cmd := &cobra.Command{
		Use:     "node",
		Short:   "Remove the guard, then answer /readyz to say so",
		Example: "  sudo portguard uninstall node",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := a.removeCommand().RunE(cmd, args); err != nil {
				return err
			}
			if err := a.removeBootUnit(cmd.Context(), bootUnit); err != nil {
				return fmt.Errorf("remove the boot unit: %w", err)
			}
			if cluster.NodeCondition {
				if err := forgetCondition(cmd.Context(), cluster); err != nil {
					return fmt.Errorf("take the condition %s off the Node: %w", kube.ConditionType, err)
				}
			}
			log, drain := a.logger()
			defer drain()
			serve.Logger = log
			server, err := server.New(serve)
			if err != nil {
				return err
			}
			return server.Serve(cmd.Context())
		},
	}
	cmd.Flags().StringVar(&serve.Listen, "listen", server.DefaultListen, "the `ADDR` on which to answer")
	cmd.Flags().StringVar(&serve.TLSCert, "tls-cert", "", "as for run")
	cmd.Flags().StringVar(&serve.TLSKey, "tls-key", "", "as for run")
	cmd.Flags().BoolVar(&cluster.NodeCondition, "node-condition", false, "also take the condition off the Node that --node-name names")
	addBootUnitFlags(cmd, &bootUnit)
	addKubeFlags(cmd, &cluster)
	return cmd
}

func forgetCondition(ctx context.Context, options kube.Options) error {
	api, err := uninstall.Connect(options.Kubeconfig)
	if err != nil {
		return err
	}
	return api.ForgetCondition(ctx, options.NodeName, string(kube.ConditionType))
}
