// Leader election imports all of client-go, which takes minutes to compile again for the race detector.
//go:build !race

package main

import (
	"github.com/spf13/cobra"

	"portguard/internal/members/kube/controller"
)

func init() { optionalCommands = append(optionalCommands, (*app).controllerCommand) }

func (a *app) controllerCommand() *cobra.Command {
	var options controller.Options
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Publish the cluster's members for every node, and roll policies out",
		Long: `Watch Nodes, pods and the network plugins' objects, and publish compact member lists
in ConfigMaps, for daemons that run with --members published. Give it the daemons'
policy, whose selectors it publishes. It also rolls each NodeGuardPolicy out to the
daemons that run with --policy. Replicas elect one leader. It needs no privileges.`,
		Example: "  portguard controller --config /etc/portguard/config.yaml",
		Args:    noArguments,
		RunE: func(cmd *cobra.Command, _ []string) error {
			log, drain := a.logger()
			defer drain()
			options.Source, options.Kube.Logger = a.source(), log
			log.Info("starting", "version", versionText(), "policy", options.Source.Path)
			return controller.Run(cmd.Context(), options)
		},
	}
	addKubeconfigFlag(cmd, &options.Kube)
	addPublicationFlags(cmd, &options.Kube)
	return cmd
}
