# A cluster on one machine. docs/deployment.md says how to start it.
name: evenhand

x-evenhand: &evenhand
  build: .
  restart: unless-stopped
  # Longer than the drain, so that the journal is shipped before the container is killed.
  stop_grace_period: 30s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-cluster: &cluster
  EVENHAND_REDIS: redis://redis:6379
  EVENHAND_KAFKA: kafka:9092

x-api-key: &api-key
  EVENHAND_API_KEY: ${EVENHAND_API_KEY:?set it to a long random secret, as docs/deployment.md shows}

x-admin-token: &admin-token
  EVENHAND_ADMIN_TOKEN: ${EVENHAND_ADMIN_TOKEN:?set it to a long random secret, as docs/deployment.md shows}

x-api: &api
  <<: *evenhand
  command: [serve]
  environment:
    <<: [*cluster, *api-key, *admin-token]
    EVENHAND_WORKERS: ${EVENHAND_WORKERS:-1}
    # Single sign-on is off while these are empty. See docs/how-to/single-sign-on.md.
    EVENHAND_PUBLIC_URL: ${EVENHAND_PUBLIC_URL:-}
    EVENHAND_OIDC_ISSUER: ${EVENHAND_OIDC_ISSUER:-}
    EVENHAND_OIDC_CLIENT_ID: ${EVENHAND_OIDC_CLIENT_ID:-}
    EVENHAND_OIDC_CLIENT_SECRET: ${EVENHAND_OIDC_CLIENT_SECRET:-}
    EVENHAND_OIDC_SCOPES: ${EVENHAND_OIDC_SCOPES:-}
    EVENHAND_OIDC_NAME_CLAIM: ${EVENHAND_OIDC_NAME_CLAIM:-}
    EVENHAND_OIDC_GROUPS_CLAIM: ${EVENHAND_OIDC_GROUPS_CLAIM:-}
    EVENHAND_OIDC_ADMIN_GROUPS: ${EVENHAND_OIDC_ADMIN_GROUPS:-}
    EVENHAND_OIDC_EDITOR_GROUPS: ${EVENHAND_OIDC_EDITOR_GROUPS:-}
    EVENHAND_OIDC_VIEWER_GROUPS: ${EVENHAND_OIDC_VIEWER_GROUPS:-}
  depends_on: [redis, kafka]

services:
  redis:
    image: redis:7-alpine
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --dir, /data]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://kafka:9092,CONTROLLER://kafka:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@kafka:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      # With one broker, only its disk keeps an acknowledged record through a power cut.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
    volumes: ["kafka:/var/lib/kafka/data"]

  # Each node has a volume of its own: its journal must outlive its container.
  api-1:
    <<: *api
    volumes: ["api-1:/data"]

  api-2:
    <<: *api
    volumes: ["api-2:/data"]

  consumer:
    <<: *evenhand
    command: [consume, --archive, /archive]
    environment:
      <<: *cluster
      EVENHAND_WEBHOOK_URL: ${EVENHAND_WEBHOOK_URL:-}
      EVENHAND_WEBHOOK_SECRET: ${EVENHAND_WEBHOOK_SECRET:-}
      EVENHAND_WEBHOOKS: ${EVENHAND_WEBHOOKS:-}
      EVENHAND_PUBLIC_URL: ${EVENHAND_PUBLIC_URL:-}
    volumes: ["consumer:/data", "archive:/archive"]
    # The image's check is of an HTTP port, and a consumer has none.
    healthcheck: {disable: true}
    depends_on: [redis, kafka]

  first-config:
    <<: *evenhand
    restart: on-failure:3
    command: [config, apply, /config/experiments.yaml, --first, --url, "http://api-1:8000"]
    environment: *admin-token
    volumes: ["./config/experiments.yaml:/config/experiments.yaml:ro"]
    healthcheck: {disable: true}
    depends_on:
      api-1: {condition: service_healthy}
      redis: {condition: service_healthy}

  proxy:
    image: traefik:v3
    restart: unless-stopped
    command:
      - --entrypoints.web.address=proxy:8000
      - --providers.file.filename=/config/proxy.yml
      - --global.checknewversion=false
      - --global.sendanonymoususage=false
    volumes: ["./config/proxy.yml:/config/proxy.yml:ro"]
    ports: ["127.0.0.1:8000:8000"]
    depends_on:
      api-2: {condition: service_healthy}
      first-config: {condition: service_completed_successfully}

  prometheus:
    profiles: [prometheus, grafana]
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: ["./config/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    secrets: [admin-token]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [grafana]
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/admin-token
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./config/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./config/grafana/dashboards:/etc/grafana/dashboards:ro
    secrets: [admin-token]
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

  locust:
    profiles: [locust]
    image: locustio/locust:2.49.0
    command: [--locustfile, /loadtest/locustfile.py, --host, "http://proxy:8000"]
    environment: *api-key
    volumes: ["./loadtest:/loadtest:ro"]
    ports: ["127.0.0.1:8089:8089"]
    depends_on: [proxy]

secrets:
  admin-token:
    environment: EVENHAND_ADMIN_TOKEN

volumes:
  api-1:
  api-2:
  archive:
  consumer:
  kafka:
  prometheus:
  redis:
