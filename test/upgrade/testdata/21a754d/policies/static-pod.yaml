# A static pod has no service account, so the policy lists the cluster itself. Put your own ranges in.
version: 1
zones:
  nodes: [192.0.2.0/24]
  pods: [10.244.0.0/16]
profiles: [kubernetes]
