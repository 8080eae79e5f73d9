apiVersion: v2
name: walpost
description: Relays outbox events from PostgreSQL's WAL to Kafka, exactly once
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
