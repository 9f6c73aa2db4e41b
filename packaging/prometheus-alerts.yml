# Alerts for Prometheus. Scrape each member's /metrics, with one job for each cluster.
groups:
  - name: hedgerow
    rules:
      - alert: HedgerowNoQuorum
        expr: hedgerow_quorum == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} reaches no quorum, so it cannot write."
          description: "`hedgerow status` names the members that are missing."

      - alert: HedgerowRefusesWrites
        expr: max by (job) (hedgerow_refuses_writes) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The quota or full disks keep data from being added to {{ $labels.job }}."
          description: "Delete or compact data, free disk space, or raise `hedgerow quota`. Writes then resume."

      - alert: HedgerowRequestsFail
        expr: >-
          sum by (job, instance) (rate(hedgerow_failed_requests_total[5m]))
          / sum by (job, instance) (rate(hedgerow_request_seconds_count[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.instance }} fail."
          description: "The member is overloaded or often without a quorum. A command's own error does not count."

      - alert: HedgerowMemberUnreachable
        expr: min by (job, member) (hedgerow_member_reachable) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A peer cannot reach the member {{ $labels.member }}."
          description: "Start it, or mend its network. One more failure may cost the quorum."

      # A cluster whose members are all down has no series left to raise the other alerts.
      - alert: HedgerowNotScraped
        expr: up == 0 and on (job, instance) count_over_time(hedgerow_ready[1d])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gives no metrics."
          description: "The member is down, or Prometheus cannot reach it."

      - alert: HedgerowNotReady
        expr: hedgerow_ready == 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} should not get clients."
          description: "It has no vote, no quorum or no disk space, or it is behind."

      - alert: HedgerowQuotaNearlyUsed
        expr: max by (job) (hedgerow_used_bytes / (hedgerow_quota_bytes > 0)) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} uses {{ $value | humanizePercentage }} of its quota."
          description: "At the quota, no data can be added."

      - alert: HedgerowSlowDisk
        expr: histogram_quantile(0.9, rate(hedgerow_log_sync_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "A tenth of the syncs of {{ $labels.instance }} take {{ $value | humanizeDuration }} or more."
          description: "The cluster goes on at the pace of its quickest quorum. If another member fails, every write waits for this disk."

      - alert: HedgerowRepaired
        expr: increase(hedgerow_repairs_total[1h]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has replaced damaged data with its peers'."
          description: "Its disk may be failing."

      - alert: HedgerowTrouble
        expr: max by (job) (hedgerow_troubles) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "A member of {{ $labels.job }} reports a trouble."
          description: "`hedgerow status` says what it is."

      - alert: HedgerowVersionHeld
        expr: max by (job) (hedgerow_version_held) == 1
        for: 2h
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.job }} is held at its cluster version."
          description: "When the upgrade is to stay, run `hedgerow upgrade`."
