apiVersion: v2
name: portguard
description: Closes every node's private ports to everyone outside the cluster
type: application
version: 0.2.0
kubeVersion: ">=1.27.0-0"
keywords: [firewall, ebpf, nftables, kubelet]
