# A whole set-up to try walpost on. Its passwords are public, so its ports are on loopback only.
name: walpost

x-relay: &relay
  build: { context: .., dockerfile: docker/Dockerfile }
  environment:
    WALPOST_POSTGRES: postgres://walpost:walpost@postgres/shop
    WALPOST_KAFKA: kafka:19092
    WALPOST_BACKFILL: all
  depends_on:
    postgres: { condition: service_healthy }
    kafka: { condition: service_started }
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped

services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=2GB]
    environment: { POSTGRES_DB: shop, POSTGRES_PASSWORD: postgres }
    volumes: ["./postgres:/docker-entrypoint-initdb.d:ro"]
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, which is closed until the set-up script has run.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.4.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_LISTENERS: INSIDE://:19092,OUTSIDE://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_NUM_PARTITIONS: 3
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]

  relay-a:
    <<: *relay
    ports: ["127.0.0.1:9464:9464"]

  relay-b:
    <<: *relay
    ports: ["127.0.0.1:9465:9464"]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/walpost/dashboard.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/walpost.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/walpost.yml:ro
      - ./grafana:/etc/walpost:ro
    ports: ["127.0.0.1:3000:3000"]
