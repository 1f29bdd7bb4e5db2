# Make the key with: fleetops key create USER --scope metrics > fleetops.key
# It sees the fleets on which USER holds `metrics`, and the nodes only if that is all of them.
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
