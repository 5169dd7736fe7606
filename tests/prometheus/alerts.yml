# Unit tests of the alerts: promtool test rules tests/prometheus/alerts.yml
#
# `5+2x60` is 5, 7, 9 and so on for 60 more samples, `5x60` stays at 5, and `_x60` is a gap.
# Most tests list every alert that fires, so each also shows that the others do not.
rule_files:
  - ../../contrib/prometheus-alerts.yml
evaluation_interval: 5m

tests:
  - name: a busy primary, its replica, a Sentinel and another team's server are healthy
    interval: 5m
    input_series:
      - { series: 'redis_up{job="j", instance="a"}', values: 1x60 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x60 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rules"}', values: 2x60 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rules_readable"}', values: 1x60 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_policy_digest"}', values: 77x60 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rule_flagged:s:*"}', values: 0+900x60 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rule_repaired:s:*"}', values: 0+900x60 }
      # A constant counter fires no alert, nor does the restart that resets it.
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rule_leaked:s:*"}', values: 9x30 0x29 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_dropped"}', values: 9x30 0x29 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_early"}', values: 9x30 0x29 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_unjournaled"}', values: 9x30 0x29 }
      # Keys with a TTL grow fast, and those without by 60 an hour.
      - { series: 'redis_db_keys{job="j", instance="a", db="db0"}', values: 9000+5005x60 }
      - { series: 'redis_db_keys_expiring{job="j", instance="a", db="db0"}', values: 0+5000x60 }
      # A bulk load of persistent data takes a quarter of an hour.
      - { series: 'redis_db_keys{job="j", instance="a", db="db1"}', values: 0x14 0+90000x3 270000x41 }
      - { series: 'redis_db_keys_expiring{job="j", instance="a", db="db1"}', values: 0x60 }
      # The replica restarts. It misses two scrapes, and has no rules for one more.
      - { series: 'redis_up{job="j", instance="b"}', values: 1x19 0 0 1x38 }
      - { series: 'redis_script_values{job="j", instance="b", key="safestr_loaded"}', values: 1x19 stale _ 1x38 }
      - { series: 'redis_script_values{job="j", instance="b", key="safestr_rules"}', values: 2x19 stale _ 0 2x37 }
      - { series: 'redis_script_values{job="j", instance="b", key="safestr_policy_digest"}', values: 77x19 stale _ 0 77x37 }
      - { series: 'redis_up{job="j", instance="sentinel"}', values: 1x60 }
      - { series: 'redis_sentinel_masters{job="j", instance="sentinel"}', values: 1x60 }
      - { series: 'redis_up{job="other", instance="c"}', values: 1x60 }
      - { series: 'redis_db_keys{job="other", instance="c", db="db0"}', values: 0+5000x60 }
      - { series: 'redis_db_keys_expiring{job="other", instance="c", db="db0"}', values: 0x60 }
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[5h])
        eval_time: 5h
        exp_samples: []

  - name: a prefix that no rule covers starts to leak after two hours, and is fixed after five
    interval: 5m
    input_series:
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x84 }
      - { series: 'redis_instance_info{job="j", instance="a", role="master"}', values: 1x84 }
      - { series: 'redis_db_keys{job="j", instance="a", db="db0"}', values: 1000000x23 1000000+50x36 1001800x23 }
      - { series: 'redis_db_keys_expiring{job="j", instance="a", db="db0"}', values: 400000x84 }
      - { series: 'redis_script_values{job="j", instance="b", key="safestr_loaded"}', values: 1x84 }
      - { series: 'redis_instance_info{job="j", instance="b", role="slave"}', values: 1x84 }
      - { series: 'redis_db_keys{job="j", instance="b", db="db0"}', values: 1000000x23 1000000+50x36 1001800x23 }
      - { series: 'redis_db_keys_expiring{job="j", instance="b", db="db0"}', values: 400000x84 }
    alert_rule_test:
      - { alertname: KeysWithoutTtlPileUp, eval_time: 2h, exp_alerts: [] }
      - alertname: KeysWithoutTtlPileUp
        eval_time: 4h
        exp_alerts:
          - exp_labels: { job: j, instance: a, db: db0, severity: warning }
            exp_annotations:
              summary: db0 of a gains 600 keys without a TTL an hour; SAFE.AUDIT TEXT names them
      - { alertname: KeysWithoutTtlPileUp, eval_time: 7h, exp_alerts: [] }

  - name: a leak is detected in a full cache, and when a job adds to it once an hour
    interval: 5m
    input_series:
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x48 }
      - { series: 'redis_db_keys{job="j", instance="a", db="db0"}', values: 90000x48 }
      - { series: 'redis_db_keys_expiring{job="j", instance="a", db="db0"}', values: 90000-50x48 }
      - { series: 'redis_db_keys{job="j", instance="a", db="db1"}', values: 0x11 500x11 1000x11 1500x11 2000 }
      - { series: 'redis_db_keys_expiring{job="j", instance="a", db="db1"}', values: 0x48 }
    promql_expr_test:
      - expr: &firing count by (alertname, instance, db, key, safestr_group) (ALERTS{alertstate="firing"})
        eval_time: 3h
        exp_samples:
          - { labels: '{alertname="KeysWithoutTtlPileUp", instance="a", db="db0"}', value: 1 }
          - { labels: '{alertname="KeysWithoutTtlPileUp", instance="a", db="db1"}', value: 1 }

  - name: persistent data grows steadily, and on the ninth day a leak starts
    interval: 5m
    input_series:
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x3200 }
      - { series: 'redis_db_keys{job="j", instance="a", db="db0"}', values: 0+100x2303 230400+300x896 }
      - { series: 'redis_db_keys_expiring{job="j", instance="a", db="db0"}', values: 0x3200 }
    promql_expr_test:
      # On the first day there is no baseline. No alert fires in the next seven.
      - expr: count_over_time(ALERTS{alertstate="firing"}[7d])
        eval_time: 8d
        exp_samples: []
      - expr: *firing
        eval_time: 8d3h
        exp_samples: &leak
          - { labels: '{alertname="KeysWithoutTtlPileUp", instance="a", db="db0"}', value: 1 }
      # After three days, the leak is still not part of the baseline.
      - { expr: *firing, eval_time: 11d, exp_samples: *leak }

  - name: keys under a rule leak or are refused
    interval: 5m
    input_series:
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x12 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rule_leaked:s:* db 3"}', values: 0x3 1x8 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_rule_refused:r:*"}', values: 0x3 1x8 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="KeysLoseTheirTtl", instance="a", key="safestr_rule_leaked:s:* db 3"}', value: 1 }
          - { labels: '{alertname="KeysLoseTheirTtl", instance="a", key="safestr_rule_refused:r:*"}', value: 1 }
      - { expr: *firing, eval_time: 1h, exp_samples: [] }

  - name: one node has no module, one no rules, and one no grant
    interval: 5m
    input_series:
      - { series: 'redis_up{job="j", instance="a"}', values: 1x12 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 0x6 1x5 }
      - { series: 'redis_script_values{job="j", instance="b", key="safestr_rules"}', values: 0x6 3x5 }
      - { series: 'redis_script_values{job="j", instance="c", key="safestr_rules_readable"}', values: 0x6 1x5 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="SafestrNotLoaded", instance="a", key="safestr_loaded"}', value: 1 }
          - { labels: '{alertname="NoTtlRules", instance="b", key="safestr_rules"}', value: 1 }
          - { labels: '{alertname="TtlRulesUnreadable", instance="c", key="safestr_rules_readable"}', value: 1 }
      - { expr: *firing, eval_time: 1h, exp_samples: [] }

  - name: rules may differ between groups and jobs, but not within one
    interval: 5m
    input_series:
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x12 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_policy_digest"}', values: 11x12 }
      - { series: 'redis_script_values{job="j", instance="b", key="safestr_policy_digest"}', values: 22x6 11x5 }
      - { series: 'redis_script_values{job="j", instance="c", key="safestr_policy_digest", safestr_group="g"}', values: 33x12 }
      - { series: 'redis_script_values{job="j", instance="d", key="safestr_policy_digest", safestr_group="g"}', values: 44x6 33x5 }
      - { series: 'redis_script_values{job="other", instance="e", key="safestr_policy_digest"}', values: 55x12 }
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="TtlRulesDiffer"}', value: 1 }
          - { labels: '{alertname="TtlRulesDiffer", safestr_group="g"}', value: 1 }
      - { expr: *firing, eval_time: 1h, exp_samples: [] }

  - name: the queue is full, and the journal cannot be written
    interval: 5m
    input_series:
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x12 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_dropped"}', values: 0x3 1x8 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_early"}', values: 0x3 1x8 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_unjournaled"}', values: 0x3 1x8 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="GraceQueueOverflowed", instance="a", key="safestr_dropped"}', value: 1 }
          - { labels: '{alertname="GraceCutShort", instance="a", key="safestr_early"}', value: 1 }
          - { labels: '{alertname="UndoJournalIncomplete", instance="a", key="safestr_unjournaled"}', value: 1 }
      - { expr: *firing, eval_time: 1h, exp_samples: [] }

  - name: one exporter lacks the script, and later the other's script fails
    interval: 5m
    input_series:
      - { series: 'redis_up{job="j", instance="a"}', values: 1x6 0x5 }
      - { series: 'redis_script_values{job="j", instance="a", key="safestr_loaded"}', values: 1x6 stale }
      - { series: 'redis_up{job="j", instance="b"}', values: 1x12 }
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="SafestrNotMonitored", instance="b"}', value: 1 }
      - expr: *firing
        eval_time: 1h
        exp_samples:
          - { labels: '{alertname="SafestrNotMonitored", instance="a"}', value: 1 }
          - { labels: '{alertname="SafestrNotMonitored", instance="b"}', value: 1 }
          - { labels: '{alertname="SafestrMetricsAbsent", key="safestr_loaded"}', value: 1 }
