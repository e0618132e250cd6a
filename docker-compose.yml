# Usage: docker compose up --scale client=20 (see docs/deployment.md).

x-hardened: &hardened
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-fedids: &fedids
  <<: *hardened
  image: ${FEDIDS_IMAGE:-fedids:0.1.0}
  pull_policy: never # built locally; a registry image with this name would be untrusted

# Probes the metrics port with bash: starting Python for each check would cost a CPU core in total.
x-healthcheck: &healthcheck
  test:
    - CMD
    - bash
    - -c
    - exec 3<>/dev/tcp/127.0.0.1/9100 && printf 'GET / HTTP/1.0\r\n\r\n' >&3 && [[ $$(cat <&3) == *'200 OK'* ]]
  interval: 30s
  timeout: 10s
  start_period: 10m

services:
  # The only container that runs as root: a short shell script. This service also builds the image.
  results:
    <<: *fedids
    build: .
    user: "0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    network_mode: none
    entrypoint: [sh, /results.sh]
    volumes:
      - ./deploy/docker/results.sh:/results.sh:ro
      - ./runs:/runs
      - handover:/handover:ro

  prepare:
    <<: *fedids
    command: compose prepare --sites /sites --handover /handover --mount /data
    network_mode: none
    depends_on:
      results: {condition: service_completed_successfully}
    environment: # each variable is forwarded only if it is set on the host
      - FEDIDS_DATA
      - FEDIDS_COLUMN
      - FEDIDS_CLEAN
      - FEDIDS_KNOWN_BAD=${FEDIDS_KNOWN_BAD:+/known-bad}
      - FEDIDS_GROUPING=${FEDIDS_GROUPING:+/grouping}
      - FEDIDS_PRESET
      - FEDIDS_PARTITION
      - FEDIDS_ALPHA
      - FEDIDS_SPLIT_SEED
      - FEDIDS_MIN_PARTITION_SIZE
      - FEDIDS_NUM_SHARDS_PER_PARTITION
      - FEDIDS_ROUNDS
      - FEDIDS_FRACTION
      - FEDIDS_FEATURES
      - FEDIDS_TASK
      - FEDIDS_STRATEGY
      - FEDIDS_SEED
      - FEDIDS_EPSILON
      - FEDIDS_SECURE
      - FEDIDS_SET
      - FEDIDS_SETTLE
    volumes:
      - &input
        type: bind
        source: ${FEDIDS_DATA:-/dev/null}
        target: /data
        read_only: true
        bind: {create_host_path: false}
      - {<<: *input, source: "${FEDIDS_KNOWN_BAD:-/dev/null}", target: /known-bad}
      - {<<: *input, source: "${FEDIDS_GROUPING:-/dev/null}", target: /grouping}
      - sites:/sites
      - handover:/handover

  server:
    <<: *fedids
    command: server --handover /handover --token-file /invitation/join.token --out /results
    hostname: server
    restart: unless-stopped
    depends_on:
      prepare: {condition: service_completed_successfully}
    environment:
      - FEDIDS_STATE=/state
      - FEDIDS_METRICS=0.0.0.0:9100
      - FEDIDS_CONSOLE=0.0.0.0:8470
      - FEDIDS_CONSOLE_URL=https://localhost:${FEDIDS_CONSOLE_PORT:-8470}
      - FEDIDS_QUORUM
      - FEDIDS_DEADLINE
      - FEDIDS_RETRAIN_EVERY
      - FEDIDS_NEW_RUN
    ports:
      - "${FEDIDS_PUBLISH:-127.0.0.1:}:50051"
      - "127.0.0.1:${FEDIDS_CONSOLE_PORT:-8470}:8470"
    volumes:
      - server:/state
      - handover:/handover:ro
      - invitation:/invitation
      - ./runs/compose:/results
    healthcheck: {<<: *healthcheck, interval: 10s}

  client:
    <<: *fedids
    command: compose replica --sites /sites --token-file /invitation/join.token
    restart: unless-stopped
    deploy:
      replicas: 5
    environment:
      - FEDIDS_SERVER=server:50051
      - FEDIDS_WAIT=inf
      - FEDIDS_METRICS=0.0.0.0:9100
      - FEDIDS_MAX_ROWS
      - FEDIDS_REQUIRE_SECURE
      - FEDIDS_REPLAY
    volumes:
      - sites:/sites
      - invitation:/invitation:ro
    healthcheck: *healthcheck

  # Logs a warning and reports unhealthy while any partition is not locked by a client.
  watch:
    <<: *fedids
    command: compose watch --sites /sites --healthy /tmp/held
    network_mode: none
    restart: unless-stopped
    volumes:
      - sites:/sites
    healthcheck:
      test: [CMD, test, -e, /tmp/held]
      interval: 20s
      start_period: 2m

  prometheus:
    <<: *hardened
    image: prom/prometheus:v3.17.0
    restart: unless-stopped
    ports:
      - "127.0.0.1:${FEDIDS_PROMETHEUS_PORT:-9090}:9090"
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:9090/-/ready"]

  # Anonymous, read-only access: anyone who can reach the port can view the dashboards.
  grafana:
    <<: *hardened
    image: grafana/grafana:13.4.1
    restart: unless-stopped
    environment:
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/federation.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      # Otherwise an update of the bundled Prometheus plugin fails on the read-only disk, and disables it.
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports:
      - "127.0.0.1:${FEDIDS_GRAFANA_PORT:-3000}:3000"
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      test: [CMD, wget, -q, --spider, "http://127.0.0.1:3000/api/health"]

volumes:
  sites: # partitions and the sites' keys; not mounted in the server
  handover: # the server's plan and the test split
  invitation: # the join token
  server: # the CA key, members, checkpoints and models; not mounted in the clients
  prometheus:
  grafana:
