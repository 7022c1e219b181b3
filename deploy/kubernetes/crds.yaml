# The resources of a staged roll-out; see docs/rollout.md.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeguardpolicies.portguard.internal
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: portguard.internal
  scope: Cluster
  names: {kind: NodeGuardPolicy, plural: nodeguardpolicies, singular: nodeguardpolicy, shortNames: [ngp]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Revision, type: string, jsonPath: .status.target.revision}
        - {name: Updated, type: integer, jsonPath: .status.updated}
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message'}
        - {name: Last good, type: string, jsonPath: .status.lastGood.revision, priority: 1}
      schema:
        openAPIV3Schema:
          description: A portguard policy, which the controller rolls out in stages to the daemons that run with --policy NAME.
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [policy]
              properties:
                policy:
                  # Unknown keys are kept for the controller to refuse. A misspelt key that was pruned could open a port.
                  description: The keys of the policy file that need no local file or URL.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-validations:
                    - {rule: '!has(self.include)', message: a NodeGuardPolicy cannot include files}
                  properties:
                    version: {type: integer, enum: [1], default: 1}
                    mode: {type: string, enum: [enforce, audit, disabled]}
                    fastPath: {type: string, enum: [tc, xdp, none]}
                    fallback: {type: string, enum: [nftables, none]}
                    include: {type: array, items: {type: string}}
                    interfaces: {type: array, items: {type: string}}
                    labels: {type: object, additionalProperties: {type: string}}
                    block: {type: array, items: {type: string}}
                    addresses: {type: array, items: {type: string}}
                    profiles:
                      type: array
                      items: {type: string, enum: [calico, cilium, docker, etcd, flannel, k3s, kops, kubernetes, monitoring, openshift, rke2, talos, weave]}
                    kubernetes:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        enabled: {type: boolean}
                        guardPods: {type: boolean}
                        loadBalancers: {type: boolean}
                        nodePorts: {type: string}
                    rules:
                      type: array
                      maxItems: 255
                      x-kubernetes-list-type: atomic
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        required: [name, ports, allow]
                        properties:
                          name: {type: string, minLength: 1, maxLength: 63}
                          ports:
                            type: array
                            minItems: 1
                            items: {x-kubernetes-int-or-string: true, minimum: 1, maximum: 65535}
                          allow: {type: array, items: {type: string}}
                          mode: {type: string, enum: [enforce, audit]}
                          action: {type: string, enum: [drop, reject]}
                          rate: {type: string}
                          to: {type: array, items: {type: string}}
                          via: {type: array, items: {type: string}}
                          needsListedMembers: {type: boolean}
                          description: {type: string, maxLength: 1024}
                rollout:
                  type: object
                  default: {}
                  properties:
                    canary:
                      description: The workers that go first, as a number, a percentage or a label selector.
                      x-kubernetes-int-or-string: true
                      minimum: 1
                      minLength: 1
                      default: 1
                    maxParallel:
                      description: The most nodes on trial at once, as a number or a percentage.
                      x-kubernetes-int-or-string: true
                      minimum: 1
                      pattern: '^([1-9][0-9]?|100)%$'
                      default: 10%
                    soak:
                      description: How long each node tries a revision before it is confirmed, such as 90s or 5m.
                      type: string
                      pattern: '^([0-9]{1,4}(ms|s|m|h)){1,3}$'
                      default: 1m
                    force:
                      description: Try a revision even where a node would refuse it.
                      type: boolean
            status:
              type: object
              properties:
                observedGeneration: {type: integer}
                phase: {type: string}
                message: {type: string}
                warnings: {type: array, items: {type: string}}
                nodes: {type: integer}
                updated: {type: integer}
                target: {type: object, properties: {revision: {type: string}, text: {type: string}}}
                lastGood: {type: object, properties: {revision: {type: string}, text: {type: string}}}
                conditions:
                  type: array
                  items:
                    type: object
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nodeguardstates.portguard.internal
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: portguard.internal
  scope: Cluster
  names: {kind: NodeGuardState, plural: nodeguardstates, singular: nodeguardstate}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: Policy, type: string, jsonPath: .status.policy}
        - {name: Revision, type: string, jsonPath: .status.revision}
        - {name: Trial, type: string, jsonPath: .spec.trial.revision}
        - {name: Progress, type: string, jsonPath: .status.progress}
        - {name: Message, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          description: What the controller asks of one node, and what its daemon reports. It is not for editing.
          type: object
          properties:
            spec:
              type: object
              properties:
                policy: {type: string}
                revision: {type: string}
                trial:
                  type: object
                  required: [id, revision, soak, started]
                  properties:
                    id: {type: string}
                    revision: {type: string}
                    soak: {type: string, pattern: '^([0-9]{1,5}(\.[0-9]+)?(ms|s|m|h)){1,3}$'}
                    force: {type: boolean}
                    started: {type: string, format: date-time}
                    kubelet: {type: string}
                    wasReady: {type: boolean}
                    kubeletAnswered: {type: boolean}
            status:
              type: object
              properties:
                policy: {type: string}
                revision: {type: string}
                trial: {type: string}
                progress: {type: string}
                closesKubelet: {type: boolean}
                message: {type: string}
