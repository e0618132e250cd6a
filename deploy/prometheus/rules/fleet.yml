# These rules need only the server's metrics, for sites that run with --forward-cases.
groups:
  - name: fleet
    rules:
      # A site with only --share also reports its open cases.
      - alert: FedidsOpenCase
        expr: fedids_site_cases{state="open"} > 0 or on (site) fedids_site_open_cases > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} has open cases ({{ $value }}); decide them in the console or with `fedids verdict`."

      - alert: FedidsInfectedDevice
        expr: fedids_site_cases{state="infected"} > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.site }} has infected cases ({{ $value }}); restore the devices, and then mark the cases as cleaned."

      - alert: FedidsSensorDown
        expr: fedids_site_sensor_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The sensor of {{ $labels.site }} does not report, so its new cases do not reach the server."

      - alert: FedidsCasesRefused
        expr: increase(fedids_refused_total{reason="quota"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A site has exceeded its quota of forwarded cases; the console's Federation page names it.

      # Sensors export these two metrics as well.
      - alert: FedidsNotificationsDelayed
        expr: fedids_notifications_pending > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot deliver its notifications; see its log for the endpoint."

      # An allowlist is edited by hand, so its age means nothing.
      - alert: FedidsFeedStale
        expr: time() - fedids_list_modified_timestamp_seconds{list="known-bad"} > 2 * 86400
        labels: {severity: warning}
        annotations:
          summary: "A known-bad list of {{ $labels.instance }} is over two days old; check the job that downloads it."
