# Copy this file to /etc/portguard/config.yaml and put your own addresses in it. Then:
#   portguard check             shows the rules that it comes to
#   systemctl start portguard   enforces it, now and from every boot
version: 1

# Nothing is dropped in audit mode. When `portguard events` shows only outsiders, change it to enforce.
mode: audit

zones:
  cluster: [10.0.0.0/16, "fd00::/64"]

# Built-in rules; `portguard profiles` lists them.
profiles: [kubernetes]

# Your own rules come first.
# rules:
#   - name: node-exporter
#     ports: [9100]
#     allow: [cluster, 192.0.2.7]
