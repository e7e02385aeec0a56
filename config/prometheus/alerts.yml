# Every node reports the same figures about consumers and results, so those rules take the max.
# Those series are absent while Redis is down, and `last_over_time` keeps a short gap from resetting an alert.
groups:
  - name: evenhand-serving
    rules:
      - alert: EvenhandNodeDown
        expr: up{job="evenhand"} == 0
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A node does not answer. Start it on the same data directory, which may hold unshipped events.
      - alert: EvenhandServerErrors
        expr: >
          sum by (instance) (rate(evenhand_http_requests_total{status="5xx"}[5m]))
          / sum by (instance) (rate(evenhand_http_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Over 1% of a node's requests fail. Read its log.
      - alert: EvenhandAssignSlow
        expr: >
          histogram_quantile(0.99, sum by (instance, le)
          (rate(evenhand_http_request_duration_seconds_bucket{route="assign"}[5m]))) > 0.01
        for: 10m
        labels: {severity: warn}
        annotations:
          summary: Assignment's p99 is above 10 ms. Add workers or nodes.
      - alert: EvenhandProcessesRestarting
        expr: increase(evenhand_process_restarts_total[15m]) > 2
        labels: {severity: warn}
        annotations:
          summary: A node's processes keep dying. Read its log, and check its memory limit.
      - alert: EvenhandConfigStale
        expr: max by (instance) (evenhand_config_age_seconds) > 30
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A node cannot confirm its config, so a halt would not reach it. Check Redis.
      - alert: EvenhandConfigDiffers
        expr: max(evenhand_config_version) - min(evenhand_config_version) > 0
        for: 1m
        labels: {severity: warn}
        annotations:
          summary: Workers serve different config versions. Run `evenhand status` on each node.

  - name: evenhand-events
    rules:
      - alert: EvenhandJournalFilling
        expr: >
          max by (instance) (evenhand_journal_backlog_bytes)
          / max by (instance) (evenhand_journal_quota_bytes) > 0.5
        for: 1m
        labels: {severity: page}
        annotations:
          summary: A node's journal is over half of its quota. Check Kafka, or raise the quota.
      - alert: EvenhandEventsRefused
        expr: increase(evenhand_events_refused_total[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: A node answers events with 503, because its journal or its disk is full.
      - alert: EvenhandExposuresUnlogged
        expr: increase(evenhand_exposures_unlogged_total[5m]) > 0
        labels: {severity: page}
        annotations:
          summary: A node serves assignments that it cannot log, because its journal or its disk is full.
      - alert: EvenhandEventsLost
        # The count dips while an emptied Redis is filled again, and its recovery is not a new loss.
        expr: >
          delta(max_over_time(
          (max(evenhand_lost_events) unless max(evenhand_missing_partitions) > 0)
          [1h:1m])[1h:1m]) > 0
        labels: {severity: page}
        annotations:
          summary: Acknowledged events can no longer be counted. Check Kafka's retention and the consumers' logs.
      - alert: EvenhandResultsStale
        # Results have no age while a consumer that has restarted has yet to catch up.
        expr: >
          max(last_over_time(evenhand_results_age_seconds[1m])) > 120
          or (max(last_over_time(evenhand_missing_partitions[1m])) == 0
          unless max(last_over_time(evenhand_results_age_seconds[1m])))
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Results are behind, so guardrails cannot act. Check the consumers, or add one.
      - alert: EvenhandPartitionsMissing
        expr: max(last_over_time(evenhand_missing_partitions[1m])) > 0
        for: 5m
        labels: {severity: page}
        annotations:
          summary: Some partitions have no summary, so there are no verdicts. Check the consumers.
      - alert: EvenhandTopicNotDurable
        expr: max(last_over_time(evenhand_topic_weaknesses[5m])) > 0
        labels: {severity: warn}
        annotations:
          summary: The topic's settings let Kafka lose acknowledged events. A consumer's log says what to change.
      - alert: EvenhandArchiveDamaged
        expr: max(last_over_time(evenhand_archive_damaged_files[5m])) > 0
        labels: {severity: page}
        annotations:
          summary: An archive file is missing or damaged. Put it back with `evenhand restore --repair`.
      - alert: EvenhandArchiveNotMaintained
        expr: min(last_over_time(evenhand_archive_maintained[5m])) == 0
        for: 15m
        labels: {severity: warn}
        annotations:
          summary: Compaction, retention and erasures are not running. `evenhand status` says why.

  - name: evenhand-experiments
    rules:
      - alert: EvenhandHealthCheckFailed
        expr: max by (experiment, phase, check) (last_over_time(evenhand_health_failed[1m])) > 0
        for: 5m
        labels: {severity: warn}
        annotations:
          summary: An experiment fails a health check. `evenhand results` says what to look at.
      - alert: EvenhandExperimentHalted
        expr: >
          max by (experiment, phase) (last_over_time(evenhand_experiment_halted_timestamp_seconds[15m]) > 0)
          > time() - 15 * 60
        labels: {severity: warn}
        annotations:
          summary: An experiment has just been halted. `evenhand results` gives the reason.
