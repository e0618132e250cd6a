# Input for `promtool test rules`, with one sample per minute.
rule_files: [../../deploy/prometheus/rules/federation.yml]
tests:
  - name: an idle server that starts a new run raises no alert
    interval: 1m
    input_series:
      - {series: 'up{job="server"}', values: 1+0x130}
      - {series: 'fedids_phase{phase="idle"}', values: 1+0x119 0+0x10}
      - {series: 'fedids_phase{phase="training"}', values: 0+0x119 1+0x10}
      - {series: fedids_progress_timestamp_seconds, values: 0+0x119 7200+60x10}
      - {series: fedids_deadline_seconds, values: 300+0x130}
      - {series: fedids_round, values: 40+0x119 0+1x10}
      - {series: fedids_planned_rounds, values: 40+0x130}
      - {series: fedids_accuracy_ratio, values: 0.99+0x119 0.6+0.01x10}
      - {series: 'fedids_site_connected{site="a"}', values: 1+0x116 0+0x2 1+0x10}
      - {series: fedids_sites_enrolled, values: 2+0x130}
      - {series: fedids_sites_trainable, values: 2+0x116 1+0x2 2+0x10}
      - {series: fedids_quorum, values: 1+0x130}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[3h])
        eval_time: 130m
        exp_samples: []

  - name: each fault raises its alert
    interval: 1m
    input_series:
      - {series: 'up{job="server"}', values: 1+0x20 0+0x9}
      - {series: 'fedids_phase{phase="training"}', values: 1+0x20}
      - {series: fedids_progress_timestamp_seconds, values: 0+0x20}
      - {series: fedids_deadline_seconds, values: 300+0x20}
      - {series: fedids_round, values: 30+0x20}
      - {series: fedids_planned_rounds, values: 40+0x20}
      - {series: fedids_accuracy_ratio, values: 0.99+0x9 0.9+0x10}
      - {series: 'fedids_site_connected{site="a"}', values: 1+0x20}
      - {series: 'fedids_site_connected{site="b"}', values: 1+0x9 0+0x10}
      - {series: fedids_sites_enrolled, values: 2+0x20}
      - {series: fedids_sites_trainable, values: 2+0x9 1+0x10}
      - {series: fedids_quorum, values: 2+0x20}
    promql_expr_test:
      - expr: ALERTS
        eval_time: 9m
        exp_samples: []
      - expr: sum by (alertname, site) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="FedidsRoundStalled"}', value: 1}
          - {labels: '{alertname="FedidsSiteMissing", site="b"}', value: 1}
          - {labels: '{alertname="FedidsQuorumLost"}', value: 1}
          - {labels: '{alertname="FedidsAccuracyFalling"}', value: 1}
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FedidsServerDown"}', value: 1}

  - name: a stale log or an unusable model raises an alert for its site
    interval: 1m
    input_series:
      - {series: fedids_model, values: 2+0x90}
      - {series: 'fedids_site_connected{site="a"}', values: 1+0x90}
      - {series: 'fedids_site_connected{site="b"}', values: 1+0x90}
      - {series: 'fedids_site_last_flow_timestamp_seconds{site="a"}', values: 0+60x90}
      - {series: 'fedids_site_last_flow_timestamp_seconds{site="b"}', values: 0+0x90}
      - {series: 'fedids_site_uses_model{site="a"}', values: 0+0x90}
      - {series: 'fedids_site_uses_model{site="b"}', values: 0+0x90}
      - {series: 'fedids_site_model{site="a"}', values: 2+0x90}
      - {series: 'fedids_site_model{site="b"}', values: 1+0x90} # pinned
    promql_expr_test:
      - expr: sum by (alertname, site) (ALERTS{alertstate="firing"})
        eval_time: 80m
        exp_samples:
          - {labels: '{alertname="FedidsSiteCannotUseModel", site="a"}', value: 1}
          - {labels: '{alertname="FedidsSiteLogStale", site="b"}', value: 1}
