global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: walpost
    static_configs:
      - targets: ["relay-a:9464", "relay-b:9464"]
