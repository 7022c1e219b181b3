# Written by "portguard init" from what this host shows. Read it before you enforce it.
version: 1

# audit counts and reports, and drops nothing. When "portguard suggest" names
# nobody whom you need, change it to enforce.
mode: audit

# PROPOSALS, from this host's subnets and routes. Everyone in them is trusted.
# Rules allow "cluster", which is both zones together and any entries of its own.
zones:
  nodes:
    - 10.0.0.0/24         # the subnet of "eth0"
  pods: []  # none found

# Built-in rules; "portguard profiles" shows them.
profiles:
  - kubernetes          # 10250/tcp is listening
  - monitoring          # 9100/tcp is listening

# Private ports that are listening and that no profile above guards.
rules:
  - name: redis
    ports: [6379/tcp]
    allow: [cluster]
