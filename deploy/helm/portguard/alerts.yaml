groups:
  - name: portguard
    rules:
      - alert: PortguardDown
        expr: up{job=~".*portguard.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "portguard on {{ $labels.instance }} does not answer."
          description: "The kernel still enforces the last policy, but nothing follows changes or repairs damage."
      - alert: PortguardNotReady
        expr: portguard_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Ports on {{ $labels.instance }} may be open."
          description: "The policy is not in the kernel, or a zone is not known yet. Run `portguard status` there."
      - alert: PortguardOutOfSync
        expr: portguard_in_sync == 0 and on (job, instance) portguard_ready == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} enforces an older policy than its file."
          description: "Run `portguard status` there to see why the file is refused or held."
      - alert: PortguardPolicyWarnings
        expr: portguard_warnings > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The policy on {{ $labels.instance }} may not do what was meant."
          description: "Members may be cut off, or a port may be wider open. `portguard status` there lists the warnings."
      # Left out: gaps that follow from the kernel's version or the operator's choice, and those with an alert of their own.
      - alert: PortguardGap
        expr: |-
          portguard_gap{gap!~"clsact|cni-bypass|pod-bypass|local-pods|host-changes|replies|unlisted-address|disabled|trial|held|feed|no-fast-path|no-fallback"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has the gap {{ $labels.gap }}."
          description: "A port may be open, or a member cut off. `portguard status` there says which, and why."
      - alert: PortguardFeedStale
        expr: portguard_gap{gap="feed"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A list or a DNS name is not up to date on {{ $labels.instance }}."
          description: "Its last good copy stays, if there is one. `portguard status` there names it, and the cause."
      - alert: PortguardBansNearlyFull
        expr: portguard_bans / portguard_bans_limit > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has little room for more bans."
          description: "Past the limit, `portguard ban` fails. Shorten the bans, or put long lists under `block`."
      - alert: PortguardReloadsFailing
        expr: increase(portguard_reload_failures_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Policy changes keep failing on {{ $labels.instance }}."
          description: "The last good policy stays in force. The daemon's log gives the cause."
      - alert: PortguardRepairedOften
        expr: increase(portguard_repairs_total[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Another program keeps damaging the guard on {{ $labels.instance }}."
          description: "The daemon's log says what it repairs. Look for a tool that flushes nftables or removes tc filters."
      - alert: PortguardLayerMissing
        expr: |-
          portguard_policy_info{mode!="disabled", fallback="nftables"}
            unless on (job, instance) portguard_fallback_active == 1
          or
          portguard_policy_info{mode!="disabled", fast_path!="none"}
            unless on (job, instance) portguard_interface_info{fast_path!="none"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A layer that the policy asks for is missing on {{ $labels.instance }}."
          description: "`portguard status` names the cause. If the kernel lacks the layer, set it to none in the policy."
      - alert: PortguardConntrackNearlyFull
        expr: portguard_conntrack_entries / (portguard_conntrack_entries_limit > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The connection-tracking table on {{ $labels.instance }} is nearly full."
          description: "The kernel drops new connections when it is full. Raise net.netfilter.nf_conntrack_max in /etc/sysctl.d, and list nf_conntrack in /etc/modules-load.d so that it holds after a reboot."
      # Those who are blocked or banned are unwanted on purpose, so there is nobody to admit.
      - alert: PortguardAuditedTraffic
        expr: rate(portguard_audited_packets_total{rule!="(blocked)", rule!="(banned)"}[10m]) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Rule {{ $labels.rule }} on {{ $labels.instance }} passes traffic that it would drop."
          description: "Run `portguard suggest` there to see who sends it."
