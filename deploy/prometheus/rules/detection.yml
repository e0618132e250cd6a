groups:
  - name: detection
    rules:
      - alert: FedidsSuspectDevice
        expr: fedids_detect_suspect_devices > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} devices are suspected to be infected; run `fedids cases` on {{ $labels.instance }} to list them."

      # A stopped sensor exports no metrics, so no other rule in this group can fire. A site that has
      # moved to another address is not down, and the alert lasts while a static target is down.
      - alert: FedidsDetectorDown
        expr: |
          max_over_time(fedids_detect_flows_total[1d]) unless fedids_detect_flows_total
          unless on (job, instance) (
            max_over_time(fedids_client_connected[1d])
            and on (site) (fedids_client_connected and on (job, instance) fedids_detect_flows_total)
          )
          or up == 0 and on (job, instance) ALERTS{alertname="FedidsDetectorDown"}
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The sensor {{ $labels.instance }} has stopped, so its site is not monitored."

      - alert: FedidsNoFlows
        expr: increase(fedids_detect_flows_total[30m]) == 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has read no flows for an hour; check Zeek and the log path."

      - alert: FedidsDetectorBehind
        expr: fedids_detect_backlog_bytes > 50e6
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has over 50 MB of unread log data, so its alerts are delayed."

      - alert: FedidsBrokenRows
        expr: rate(fedids_detect_skipped_rows_total[15m]) > 0.01 * rate(fedids_detect_flows_total[15m])
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} skips more than 1% of its input rows; see its log for the cause."

      - alert: FedidsAlertsHeldBack
        expr: increase(fedids_detect_held_back_alerts_total[1h]) > 10
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} exceeds its alert rate limit; `fedids cases` lists all findings."

      - alert: FedidsNoModel
        expr: fedids_detect_model_version == 0 and on (instance) fedids_client_connected
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has joined a federation but has no model, so it uses only behavioural detection."
