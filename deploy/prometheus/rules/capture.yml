groups:
  - name: fedids-capture
    rules:
      - alert: FedidsPacketsDropped
        expr: increase(fedids_detect_dropped_packets_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops captured packets; mirror less traffic, or give it more CPU time."
