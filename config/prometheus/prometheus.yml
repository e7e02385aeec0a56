global:
  scrape_interval: 10s
  evaluation_interval: 10s

rule_files: [alerts.yml]

scrape_configs:
  # Each node, never the proxy: a node reports its own workers.
  - job_name: evenhand
    # Series about results are shown only to the admin.
    authorization:
      credentials_file: /run/secrets/admin-token
    static_configs:
      - targets: ["api-1:8000", "api-2:8000"]
