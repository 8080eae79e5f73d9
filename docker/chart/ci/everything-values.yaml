image: { repository: registry.example.com/walpost, tag: 0.1.0, pullSecrets: [{ name: registry }] }
config: |
  [postgres]
  url = "postgres://walpost@db/shop"
  password = "${file:/secrets/shop.db/password}"
  [kafka]
  brokers = "kafka:9092"
  token = { file = "/tokens/kafka" }
secrets: [shop.db]
env: [{ name: WALPOST_BACKFILL, value: none }]
envFrom: [{ configMapRef: { name: common } }]
volumes: [{ name: tokens, projected: { sources: [{ serviceAccountToken: { path: kafka, audience: kafka } }] } }]
volumeMounts: [{ name: tokens, mountPath: /tokens }]
nodeSelector: { pool: relays }
tolerations: [{ operator: Exists }]
priorityClassName: high
podAnnotations: { team: shop }
podLabels: { team: shop }
serviceAccount: { annotations: { team: shop } }
serviceMonitor: { enabled: true, labels: { release: prometheus } }
