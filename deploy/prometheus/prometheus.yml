# Make the key with: fleetops key create USER --scope metrics > fleetops.key
# The key sees the fleets on which USER has `metrics`. It sees the nodes only if USER has that on every fleet.
rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fleetops
    scrape_interval: 15s
    scheme: http
    authorization:
      credentials_file: fleetops.key
    static_configs:
      - targets: ["127.0.0.1:8000"]

  # The launched engines' own metrics, through the site. Each has the labels fleet, replica and node.
  - job_name: fleetops-engines
    scrape_interval: 15s
    scheme: http
    authorization:
      credentials_file: fleetops.key
    http_sd_configs:
      - url: http://127.0.0.1:8000/metrics/replicas
        refresh_interval: 15s
        authorization:
          # Some versions of Prometheus have no default for the type here.
          type: Bearer
          credentials_file: fleetops.key
