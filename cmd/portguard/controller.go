package main

import (
	"github.com/spf13/cobra"

	"portguard/internal/members/kube"
	"portguard/internal/members/kube/controller"
	"portguard/internal/members/kube/publication"
)

func (a *app) controllerCommand() *cobra.Command {
	var options controller.Options
	cmd := &cobra.Command{
		Use:   "controller",
		Short: "Watch the cluster once, and publish its members for every node",
		Long: `Watch Nodes, pods and the network plugins' objects, and publish compact member lists
in ConfigMaps, for daemons that run with --members published. Give it the daemons'
policy, whose selectors it publishes. Replicas elect one leader. It needs no privileges.`,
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

// addMemberFlags is for a command that asks the cluster for its members.
func addMemberFlags(cmd *cobra.Command, options *kube.Options) {
	addKubeFlags(cmd, options)
	addPublicationFlags(cmd, options)
	options.Members = kube.Direct
	cmd.Flags().Var(choice[kube.Source]{&options.Members, kube.ParseSource}, "members",
		"the `SOURCE` of the cluster's members: direct from its Nodes, or published by the controller")
	completeWith(cmd, "members", string(kube.Direct), string(kube.Published))
}

func addKubeFlags(cmd *cobra.Command, options *kube.Options) {
	addKubeconfigFlag(cmd, options)
	cmd.Flags().StringVar(&options.NodeName, "node-name", "", "the `NAME` of this machine's Node (default: the host name)")
}

func addKubeconfigFlag(cmd *cobra.Command, options *kube.Options) {
	cmd.Flags().StringVar(&options.Kubeconfig, "kubeconfig", "", "the `FILE` with which to reach Kubernetes (default: the pod's service account)")
}

func addPublicationFlags(cmd *cobra.Command, options *kube.Options) {
	cmd.Flags().StringVar(&options.Namespace, "namespace", "", "the `NAMESPACE` of the published members (default: the pod's own, else kube-system)")
	cmd.Flags().StringVar(&options.Publication, "publication", publication.DefaultName, "the `NAME` under which the members are published")
}
