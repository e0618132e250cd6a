# Input for `promtool test rules`, with one sample per minute.
rule_files: [../../deploy/prometheus/rules/detection.yml, ../../deploy/prometheus/rules/fleet.yml]
tests:
  - name: a site that resumes at another address is not down
    interval: 1m
    input_series:
      - {series: 'fedids_detect_flows_total{job="client",instance="old"}', values: 0+100x10 stale}
      - {series: 'fedids_client_connected{job="client",instance="old",site="a"}', values: 1x10 stale}
      - {series: 'fedids_detect_flows_total{job="client",instance="new"}', values: _x11 0+100x30}
      - {series: 'fedids_client_connected{job="client",instance="new",site="a"}', values: _x11 1x30}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 40m, exp_samples: []}

  - name: a sensor that stays down keeps its alert beyond a day, until it returns
    interval: 1m
    input_series:
      - {series: 'fedids_detect_flows_total{job="client",instance="a"}', values: 0+100x10 stale _x1500 1+1x9}
      - {series: 'up{job="client",instance="a"}', values: 1x10 0x1500 1x9}
    promql_expr_test:
      - expr: count(ALERTS{alertname="FedidsDetectorDown",alertstate="firing"})
        eval_time: 25h
        exp_samples: [{labels: "{}", value: 1}]
      - {expr: ALERTS, eval_time: 1518m, exp_samples: []}

  - name: a restart of a forwarding site raises no alert, but a longer silence does
    interval: 1m
    input_series:
      - {series: 'fedids_site_sensor_up{site="restarted"}', values: 1 1 0 1x7}
      - {series: 'fedids_site_sensor_up{site="dead"}', values: 1 1 0x8}
    promql_expr_test:
      - expr: group by (site) (count_over_time(ALERTS{alertstate="firing"}[1h]))
        eval_time: 9m
        exp_samples: [{labels: '{site="dead"}', value: 1}]

  - name: undelivered notifications, an old feed and a full quota raise their alerts
    interval: 1m
    input_series:
      - {series: fedids_notifications_pending, values: 3x20}
      - {series: 'fedids_list_modified_timestamp_seconds{list="known-bad"}', values: -172000x20}
      - {series: 'fedids_list_modified_timestamp_seconds{list="allowlist"}', values: -900000x20}
      - {series: 'fedids_refused_total{reason="quota"}', values: 0x10 1x10}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 10m, exp_samples: []}
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 20m, exp_samples: [{labels: "{}", value: 3}]}
