# Each test lists every alert that fires, so it also shows that the healthy nodes beside it raise none.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a daemon that stays down, not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="kube-system/portguard", instance="down"}', values: 0x20}
      - {series: 'up{job="portguard", instance="restarts"}', values: 1x7 0 0 1x10}
      - {series: 'up{job="other", instance="other"}', values: 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples:
          - {labels: '{alertname="PortguardDown", instance="down"}', value: 1}

  - name: a warning that lasts, not one while an interface comes up
    interval: 1m
    input_series:
      - {series: 'portguard_warnings{instance="typo"}', values: 1x20}
      - {series: 'portguard_warnings{instance="boots"}', values: 1 1 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="PortguardPolicyWarnings", instance="typo"}', value: 1}

  - name: not ready outranks out of sync
    interval: 1m
    input_series:
      - {series: 'portguard_ready{instance="open"}', values: 0x20}
      - {series: 'portguard_in_sync{instance="open"}', values: 0x20}
      - {series: 'portguard_ready{instance="typo"}', values: 1x20}
      - {series: 'portguard_in_sync{instance="typo"}', values: 0x20}
      - {series: 'portguard_ready{instance="starts"}', values: 0 0 0 1x20}
      - {series: 'portguard_in_sync{instance="starts"}', values: 0 0 0 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PortguardNotReady", instance="open"}', value: 1}
          - {labels: '{alertname="PortguardOutOfSync", instance="typo"}', value: 1}

  - name: a gap that lasts, not one that passes or that the kernel's version brings
    interval: 1m
    input_series:
      - {series: 'portguard_gap{instance="stale", gap="kubernetes-api"}', values: 1x20}
      - {series: 'portguard_gap{instance="upgrade", gap="publication"}', values: 1x3 stale}
      - {series: 'portguard_gap{instance="old", gap="clsact"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PortguardGap", instance="stale"}', value: 1}

  - name: a list that stays stale, not a short outage; bans near their limit
    interval: 1m
    input_series:
      - {series: 'portguard_gap{instance="stale", gap="feed"}', values: 1x40}
      - {series: 'portguard_gap{instance="outage", gap="feed"}', values: _x20 1x20}
      - {series: 'portguard_bans{instance="full"}', values: 240000x40}
      - {series: 'portguard_bans_limit{instance="full"}', values: 250000x40}
      - {series: 'portguard_bans{instance="some"}', values: 100000x40}
      - {series: 'portguard_bans_limit{instance="some"}', values: 250000x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {labels: '{alertname="PortguardFeedStale", instance="stale"}', value: 1}
          - {labels: '{alertname="PortguardBansNearlyFull", instance="full"}', value: 1}

  - name: repeated failures and repairs, not single ones
    interval: 1m
    input_series:
      - {series: 'portguard_reload_failures_total{instance="often"}', values: 0+1x20}
      - {series: 'portguard_repairs_total{instance="often"}', values: 0+1x20}
      - {series: 'portguard_reload_failures_total{instance="once"}', values: 0x10 1x10}
      - {series: 'portguard_repairs_total{instance="once"}', values: 0x10 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PortguardReloadsFailing", instance="often"}', value: 1}
          - {labels: '{alertname="PortguardRepairedOften", instance="often"}', value: 1}

  - name: a missing layer, not one that is switched off
    interval: 1m
    input_series:
      - {series: 'portguard_policy_info{instance="no-bpf", mode="enforce", fast_path="tc", fallback="nftables"}', values: 1x20}
      - {series: 'portguard_fallback_active{instance="no-bpf"}', values: 1x20}
      - {series: 'portguard_interface_info{instance="no-bpf", interface="eth0", fast_path="none"}', values: 1x20}
      - {series: 'portguard_policy_info{instance="no-nft", mode="enforce", fast_path="tc", fallback="nftables"}', values: 1x20}
      - {series: 'portguard_fallback_active{instance="no-nft"}', values: 0x20}
      - {series: 'portguard_interface_info{instance="no-nft", interface="eth0", fast_path="tc"}', values: 1x20}
      - {series: 'portguard_policy_info{instance="chosen", mode="enforce", fast_path="none", fallback="nftables"}', values: 1x20}
      - {series: 'portguard_fallback_active{instance="chosen"}', values: 1x20}
      - {series: 'portguard_policy_info{instance="off", mode="disabled", fast_path="tc", fallback="nftables"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PortguardLayerMissing", instance="no-bpf"}', value: 1}
          - {labels: '{alertname="PortguardLayerMissing", instance="no-nft"}', value: 1}

  - name: a nearly full table, not one without a limit
    interval: 1m
    input_series:
      - {series: 'portguard_conntrack_entries{instance="full"}', values: 950x10}
      - {series: 'portguard_conntrack_entries_limit{instance="full"}', values: 1000x10}
      - {series: 'portguard_conntrack_entries{instance="half"}', values: 500x10}
      - {series: 'portguard_conntrack_entries_limit{instance="half"}', values: 1000x10}
      - {series: 'portguard_conntrack_entries{instance="unlimited"}', values: 500x10}
      - {series: 'portguard_conntrack_entries_limit{instance="unlimited"}', values: 0x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PortguardConntrackNearlyFull", instance="full"}', value: 1}

  - name: steady audited traffic, not a burst
    interval: 1m
    input_series:
      - {series: 'portguard_audited_packets_total{instance="a", rule="kubelet"}', values: 0+5x40}
      - {series: 'portguard_audited_packets_total{instance="a", rule="etcd"}', values: 0x30 900x10}
      - {series: 'portguard_audited_packets_total{instance="a", rule="(blocked)"}', values: 0+5x40}
    alert_rule_test:
      - alertname: PortguardAuditedTraffic
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: a, rule: kubelet, severity: info}
            exp_annotations:
              summary: Rule kubelet on a passes traffic that it would drop.
              description: Run `portguard suggest` there to see who sends it.
