groups:
  - name: federation
    rules:
      - alert: FedidsServerDown
        expr: up{job="server"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The server does not respond, so the other federation alerts cannot fire.

      # A round can reach the deadline twice: once in training and once in evaluation.
      - alert: FedidsRoundStalled
        expr: |
          time() - fedids_progress_timestamp_seconds > 2 * fedids_deadline_seconds
          and ignoring (phase) fedids_phase{phase=~"agreeing|training|judging"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No round has finished within twice the deadline; run `fedids status` for the cause.

      - alert: FedidsSiteMissing
        expr: fedids_site_connected == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} is not connected, so its data is not being used."

      - alert: FedidsQuorumLost
        expr: fedids_sites_trainable < fedids_quorum and fedids_sites_enrolled > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Only {{ $value }} sites are available for training, which is below the quorum.

      # A new run starts from untrained weights, so the first half of its rounds is ignored.
      - alert: FedidsAccuracyFalling
        expr: |
          fedids_accuracy_ratio < max_over_time(fedids_accuracy_ratio[1h]) - 0.05
          and fedids_round >= fedids_planned_rounds / 2
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Accuracy is more than 5 percentage points below its maximum of the last hour.

      - alert: FedidsSiteLogStale
        expr: time() - fedids_site_last_flow_timestamp_seconds > 3600 and on (site) fedids_site_connected == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has read no new flows for an hour; check Zeek and the log path."

      - alert: FedidsSiteCannotUseModel
        expr: fedids_site_uses_model == 0 and on (site) fedids_site_model == scalar(fedids_model) and on (site) fedids_site_connected == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.site }} has the published model but cannot use it for detection; see its log for the cause."
