package main

import (
	"github.com/spf13/cobra"

	"portguard/internal/members/kube"
	"portguard/internal/members/kube/publication"
)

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
