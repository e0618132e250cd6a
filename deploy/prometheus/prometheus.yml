global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - rules/*.yml

scrape_configs:
  - job_name: server
    scrape_interval: 2s # a small run takes only seconds
    static_configs:
      - targets: [server:9100]

  # Compose resolves a service name to the addresses of all its replicas.
  - job_name: client
    dns_sd_configs:
      - names: [client]
        type: A
        port: 9100
        refresh_interval: 5s
