# Prometheus alerts for safestr. They need redis_exporter --script=redis_exporter.lua on each node.
groups:
  - name: safestr-leaks
    rules:
      # The module counts only keys that a rule covers. These come from the server's own totals.
      - record: db:redis_keys_without_ttl
        expr: |
          (redis_db_keys - redis_db_keys_expiring)
          and on (job, instance) redis_script_values{key="safestr_loaded"}
      - record: db:redis_keys_without_ttl:delta1h
        expr: delta(db:redis_keys_without_ttl[1h])

      # Persistent data grows too, so a leak is growth above twice the baseline: the maximum of the
      # four hours around this time last week, or else yesterday. A bulk load counts as growth for
      # one hour, so `for` is longer. Replicas are excluded, as they would duplicate the alert.
      - alert: KeysWithoutTtlPileUp
        expr: |
          db:redis_keys_without_ttl:delta1h > 100
          unless db:redis_keys_without_ttl:delta1h <= 2 * (
            max_over_time(db:redis_keys_without_ttl:delta1h[4h] offset 166h)
            or max_over_time(db:redis_keys_without_ttl:delta1h[4h] offset 22h)
          )
          unless on (job, instance) redis_instance_info{role="slave"}
        for: 90m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.db }} of {{ $labels.instance }} gains {{ printf "%.0f" $value }} keys without a TTL an hour; SAFE.AUDIT TEXT names them'

      - alert: KeysLoseTheirTtl
        expr: increase(redis_script_values{key=~"safestr_rule_(leaked|refused):.*"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.key }} is rising on {{ $labels.instance }}; SAFE.LOG names the client"

  - name: safestr-enforcement
    rules:
      - alert: SafestrNotLoaded
        expr: redis_script_values{key="safestr_loaded"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} runs without safestr, so it enforces no TTL rule"

      - alert: NoTtlRules
        expr: redis_script_values{key="safestr_rules"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has safestr but no rules"

      # Where one job has nodes that are meant to differ, give their targets a safestr_group label.
      - alert: TtlRulesDiffer
        expr: |
          min by (job, safestr_group) (redis_script_values{key="safestr_policy_digest"})
          != max by (job, safestr_group) (redis_script_values{key="safestr_policy_digest"})
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The nodes of {{ $labels.job }} have different TTL rules; safestr diff shows how"

      - alert: GraceQueueOverflowed
        expr: increase(redis_script_values{key="safestr_dropped"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} lost track of keys in grace; only a sweep repairs them"

      - alert: GraceCutShort
        expr: increase(redis_script_values{key="safestr_early"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has a full queue, and repairs keys before their grace is over"

      - alert: UndoJournalIncomplete
        expr: increase(redis_script_values{key="safestr_unjournaled"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} made changes that SAFE.UNDO cannot take back; see its log"

  # The alerts above cannot fire without their series. These fire when a series is missing.
  - name: safestr-monitoring
    rules:
      # Excludes Sentinels, which run no scripts, and jobs that do not use the script.
      - alert: SafestrNotMonitored
        expr: |
          redis_up
          unless on (job, instance) redis_script_values{key="safestr_loaded"}
          unless on (job, instance) redis_sentinel_masters
          and on (job) last_over_time(redis_script_values{key="safestr_loaded"}[1d])
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "redis_exporter.lua does not run on {{ $labels.instance }}"

      - alert: SafestrMetricsAbsent
        expr: absent(redis_script_values{key="safestr_loaded"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "No exporter runs redis_exporter.lua"

      - alert: TtlRulesUnreadable
        expr: redis_script_values{key="safestr_rules_readable"} == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The exporter cannot list the rules of {{ $labels.instance }}; grant it +safe.policy|list"
