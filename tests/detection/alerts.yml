rule_files: [../../deploy/prometheus/rules/detection.yml, ../../deploy/prometheus/rules/capture.yml]
evaluation_interval: 1m

tests:
  - name: a healthy detector
    interval: 1m
    input_series:
      - {series: 'fedids_detect_flows_total{instance="a"}', values: 0+100x90}
      - {series: 'fedids_detect_skipped_rows_total{instance="a"}', values: 0x90}
      - {series: 'fedids_detect_held_back_alerts_total{instance="a"}', values: 0x90}
      - {series: 'fedids_detect_suspect_devices{instance="a"}', values: 0x90}
      - {series: 'fedids_detect_model_version{instance="a"}', values: 3x90}
      - {series: 'fedids_detect_backlog_bytes{instance="a"}', values: 40x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 90m, exp_samples: []}

  - name: everything wrong
    interval: 1m
    input_series:
      - {series: 'fedids_detect_flows_total{instance="a"}', values: 5x90}
      - {series: 'fedids_detect_skipped_rows_total{instance="a"}', values: 0+9x90}
      - {series: 'fedids_detect_held_back_alerts_total{instance="a"}', values: 0+1x90}
      - {series: 'fedids_detect_suspect_devices{instance="a"}', values: 1x90}
      - {series: 'fedids_detect_model_version{instance="a"}', values: 0x90}
      - {series: 'fedids_client_connected{instance="a"}', values: 1x90}
      - {series: 'fedids_detect_backlog_bytes{instance="a"}', values: 90000000x90}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples: [{labels: "{}", value: 6}]

  - name: a detector that dies, beside one that needs no model
    interval: 1m
    input_series:
      - {series: 'fedids_detect_flows_total{instance="a"}', values: 0+100x10 stale}
      - {series: 'fedids_detect_flows_total{instance="b"}', values: 0+100x90}
      - {series: 'fedids_detect_model_version{instance="b"}', values: 0x90}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 90m
        exp_samples: [{labels: '{alertname="FedidsDetectorDown", instance="a"}', value: 1}]

  - name: a capture that drops packets for five minutes
    interval: 1m
    input_series:
      - {series: 'fedids_detect_dropped_packets_total{instance="a"}', values: 0x20 9+9x4 45x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}
      - expr: count(ALERTS{alertname="FedidsPacketsDropped", alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: "{}", value: 1}]
      - {expr: ALERTS, eval_time: 60m, exp_samples: []}
