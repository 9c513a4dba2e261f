# Alerts for Shoal. docs/operate/monitoring.md says what to do about each, and alerts.test.yml tests them.
# The thresholds are starting points: above all, set the latency threshold to your own objective.
groups:
  - name: shoal-servers
    rules:
      - alert: ShoalDown
        # A scrape also fails while the frontends have no scheduler.
        expr: up{job="shoal"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"

      - alert: ShoalNotReady
        # Long enough for most start-ups and drains.
        expr: shoal_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is up, but not ready"

      - alert: ShoalSchedulerCrashLoop
        expr: resets(shoal_uptime_seconds[30m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "The scheduler of {{ $labels.instance }} keeps restarting"

      - alert: ShoalFrontendCrashLoop
        # Restarting all frontends on purpose, once or twice, stays below this threshold.
        expr: increase(shoal_frontend_restarts_total[10m]) > 3 * max_over_time(shoal_frontends[10m])
        labels: {severity: warning}
        annotations:
          summary: "The frontends of {{ $labels.instance }} keep restarting"

      - alert: ShoalSharedMemoryFull
        expr: shoal_shared_memory_used_bytes / shoal_shared_memory_budget_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over 90% of --shm-budget"

  - name: shoal-models
    rules:
      - alert: ShoalHighP95Latency
        expr: |
          histogram_quantile(
            0.95, sum by (instance, model, le) (rate(shoal_request_duration_seconds_bucket[5m]))
          ) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "p95 of {{ $labels.model }} on {{ $labels.instance }} is over 0.5 s"

      - alert: ShoalQueueSaturated
        # Refusals count too: a queue can be full by bytes, at one priority, or between two scrapes.
        expr: |
          max by (instance, model) (
            avg_over_time(nv_inference_pending_request_count[2m]) / shoal_queue_limit_requests
          ) > 0.8
          or
          sum by (instance, model) (rate(shoal_refusals_total{cause="queue_full"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.model }} on {{ $labels.instance }} is full or nearly"

      - alert: ShoalHighFailureRate
        # Failures have a `reason` that successes lack, so both are summed. Cancellations do not count.
        expr: |
          sum by (instance, model) (rate(nv_inference_request_failure{reason!="CANCELED"}[5m]))
          /
          (
            sum by (instance, model) (rate(nv_inference_request_failure{reason!="CANCELED"}[5m]))
            + sum by (instance, model) (rate(nv_inference_request_success[5m]))
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of requests to {{ $labels.model }} on {{ $labels.instance }} fail"

      - alert: ShoalPendingWithoutExecutions
        expr: |
          min_over_time(nv_inference_pending_request_count[2m]) > 0
          and
          increase(nv_inference_exec_count[2m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: "Requests wait for {{ $labels.model }} on {{ $labels.instance }}, and none ends"

      - alert: ShoalWorkerCrashLoop
        # One fault of a GPU restarts many workers at once, so the restarts must also continue for a while.
        expr: |
          increase(shoal_worker_restarts_total[10m]) > 3
          and
          changes(shoal_worker_restarts_total[10m]) >= 3
        labels: {severity: critical}
        annotations:
          summary: "Workers of {{ $labels.model }} on {{ $labels.instance }} keep restarting"

      - alert: ShoalReloadFailed
        expr: increase(shoal_model_reloads_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not reload {{ $labels.model }}: the old one serves"

      - alert: ShoalCanaryDemoted
        expr: shoal_canary_demoted == 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }}/{{ $labels.version }} on {{ $labels.instance }} has lost its traffic"

  - name: shoal-gpus
    rules:
      - alert: ShoalGpuMemoryHigh
        expr: nv_gpu_memory_used_bytes / nv_gpu_memory_total_bytes > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gpu_uuid }} on {{ $labels.instance }} uses over 90% of its memory"

      - alert: ShoalGpuQuarantined
        expr: shoal_gpu_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.gpu_uuid }} on {{ $labels.instance }} is quarantined"

      - alert: ShoalGpuMonitorDown
        expr: shoal_gpu_monitor_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "NVML does not answer on {{ $labels.instance }}, so faults go unseen"
