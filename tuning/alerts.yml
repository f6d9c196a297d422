# Prometheus rules for a scrape job named ringkv. docs/operations.md says what to do about each.
groups:
  - name: ringkv
    rules:
      - alert: RingkvNodeDown
        expr: "up{job='ringkv'} == 0"
        for: 2m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} does not answer" }
      - alert: RingkvPeerDown
        expr: "ringkv_members{health='DOWN'} > 0"
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} cannot reach a member" }
      - alert: RingkvRequestsFail
        expr: "sum by (instance) (rate(ringkv_failures_total[5m])) > 0.01 * sum by (instance) (rate(ringkv_requests_total[5m]))"
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} fails over 1% of its requests" }
      - alert: RingkvOverloaded
        expr: "sum by (instance) (rate(ringkv_overloads_total[5m])) > 0"
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} refuses requests for want of room" }
      - alert: RingkvSlowRequests
        expr: "histogram_quantile(0.99, sum by (instance, le) (rate(ringkv_request_seconds_bucket{operation=~'get|write'}[5m]))) > 0.02"
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} has a p99 over 20 ms" }
      - alert: RingkvSlowDisk
        expr: "histogram_quantile(0.5, rate(ringkv_log_sync_seconds_bucket[5m])) > 0.005"
        for: 10m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} takes over 5 ms to sync its log" }
      - alert: RingkvCompactionDebt
        expr: "rate(ringkv_write_stall_seconds_total[10m]) > 0.1"
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} is slowing writes to keep up with compaction" }
      - alert: RingkvDiskFilling
        expr: "ringkv_disk_free_bytes / ringkv_disk_size_bytes < 0.2"
        for: 10m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} has under 20% of its disk free" }
      - alert: RingkvDamaged
        expr: "ringkv_damaged > 0"
        for: 30m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.instance }} has damage that has not healed" }
      - alert: RingkvHintsPileUp
        expr: "ringkv_hint_bytes > 2^30"
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} keeps over 1 GiB of writes for other nodes" }
      - alert: RingkvRepairOverdue
        expr: "ringkv_repair_age_seconds > 3 * ringkv_repair_interval_seconds"
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} has slices that missed three repairs" }
      - alert: RingkvWarning
        expr: "ringkv_warnings > 0"
        for: 30m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.instance }} has a warning in ringkv status" }
