# promtool test rules deploy/alerts.test.yml
# In each test the server "bad" must set off the alert, and the server "good" must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: "ShoalDown: one missed scrape is no outage"
    interval: 1m
    input_series:
      - series: 'up{instance="bad",job="shoal"}'
        values: 1 0x20
      - series: 'up{instance="good",job="shoal"}'
        values: 1 1 1 1 1 0 1x15
    alert_rule_test:
      - {alertname: ShoalDown, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, job: shoal, severity: critical}
            exp_annotations: {summary: "bad does not answer scrapes"}

  - name: "ShoalNotReady: a start-up of five minutes is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_ready{instance="bad"}'
        values: 0x20
      - series: 'shoal_ready{instance="good"}'
        values: 1x7 0x4 1x7
    alert_rule_test:
      - {alertname: ShoalNotReady, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalNotReady
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "bad is up, but not ready"}

  - name: "ShoalSchedulerCrashLoop: one restart is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_uptime_seconds{instance="bad"}'
        values: 900 20 80 10 70 5+60x10
      - series: 'shoal_uptime_seconds{instance="good"}'
        values: 900 20+60x15
    alert_rule_test:
      - {alertname: ShoalSchedulerCrashLoop, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalSchedulerCrashLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: critical}
            exp_annotations: {summary: "The scheduler of bad keeps restarting"}

  - name: "ShoalFrontendCrashLoop: restarting all four once is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_frontend_restarts_total{instance="bad"}'
        values: 0+2x20
      - series: 'shoal_frontend_restarts_total{instance="good"}'
        values: 0 0 0 4x17
      - series: 'shoal_frontends{instance="bad"}'
        values: 4x20
      - series: 'shoal_frontends{instance="good"}'
        values: 4x20
    alert_rule_test:
      - {alertname: ShoalFrontendCrashLoop, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalFrontendCrashLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "The frontends of bad keep restarting"}

  - name: "ShoalSharedMemoryFull: 80% is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_shared_memory_used_bytes{instance="bad"}'
        values: 95x20
      - series: 'shoal_shared_memory_used_bytes{instance="good"}'
        values: 80x20
      - series: 'shoal_shared_memory_budget_bytes{instance="bad"}'
        values: 100x20
      - series: 'shoal_shared_memory_budget_bytes{instance="good"}'
        values: 100x20
    alert_rule_test:
      - {alertname: ShoalSharedMemoryFull, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalSharedMemoryFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "bad uses over 90% of --shm-budget"}

  - name: "ShoalHighP95Latency: 10% slow fires, and 2% is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_request_duration_seconds_bucket{instance="bad",model="m",version="1",le="0.25"}'
        values: 0+90x20
      - series: 'shoal_request_duration_seconds_bucket{instance="good",model="m",version="1",le="0.25"}'
        values: 0+98x20
      - series: 'shoal_request_duration_seconds_bucket{instance="bad",model="m",version="1",le="0.5"}'
        values: 0+90x20
      - series: 'shoal_request_duration_seconds_bucket{instance="good",model="m",version="1",le="0.5"}'
        values: 0+98x20
      - series: 'shoal_request_duration_seconds_bucket{instance="bad",model="m",version="1",le="1"}'
        values: 0+100x20
      - series: 'shoal_request_duration_seconds_bucket{instance="good",model="m",version="1",le="1"}'
        values: 0+100x20
      - series: 'shoal_request_duration_seconds_bucket{instance="bad",model="m",version="1",le="+Inf"}'
        values: 0+100x20
      - series: 'shoal_request_duration_seconds_bucket{instance="good",model="m",version="1",le="+Inf"}'
        values: 0+100x20
    alert_rule_test:
      - {alertname: ShoalHighP95Latency, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalHighP95Latency
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, severity: warning}
            exp_annotations: {summary: "p95 of m on bad is over 0.5 s"}

  - name: "ShoalQueueSaturated: by its length"
    interval: 1m
    input_series:
      - series: 'nv_inference_pending_request_count{instance="bad",model="m",version="1"}'
        values: 90x20
      - series: 'nv_inference_pending_request_count{instance="good",model="m",version="1"}'
        values: 10x4 100 10x15
      - series: 'shoal_queue_limit_requests{instance="bad",model="m",version="1"}'
        values: 100x20
      - series: 'shoal_queue_limit_requests{instance="good",model="m",version="1"}'
        values: 100x20
    alert_rule_test:
      - {alertname: ShoalQueueSaturated, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalQueueSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, severity: warning}
            exp_annotations: {summary: "The queue of m on bad is full or nearly"}

  - name: "ShoalQueueSaturated: by its refusals, though one burst is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_refusals_total{instance="bad",cause="queue_full",model="m",version="1"}'
        values: 0+5x20
      - series: 'shoal_refusals_total{instance="good",cause="queue_full",model="m",version="1"}'
        values: 0x8 50x11
    alert_rule_test:
      - {alertname: ShoalQueueSaturated, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalQueueSaturated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, severity: warning}
            exp_annotations: {summary: "The queue of m on bad is full or nearly"}

  - name: "ShoalHighFailureRate: clients that hang up are quiet"
    interval: 1m
    input_series:
      - series: 'nv_inference_request_success{instance="bad",model="m",version="1"}'
        values: 0+90x20
      - series: 'nv_inference_request_success{instance="good",model="m",version="1"}'
        values: 0+90x20
      - series: 'nv_inference_request_failure{instance="bad",model="m",version="1",reason="BACKEND"}'
        values: 0+10x20
      - series: 'nv_inference_request_failure{instance="good",model="m",version="1",reason="BACKEND"}'
        values: 0+1x20
      - series: 'nv_inference_request_failure{instance="bad",model="m",version="1",reason="CANCELED"}'
        values: 0x20
      - series: 'nv_inference_request_failure{instance="good",model="m",version="1",reason="CANCELED"}'
        values: 0+50x20
    alert_rule_test:
      - {alertname: ShoalHighFailureRate, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalHighFailureRate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, severity: critical}
            exp_annotations: {summary: "Over 5% of requests to m on bad fail"}

  - name: "ShoalHighFailureRate: with no successes at all, though an idle model is quiet"
    interval: 1m
    input_series:
      - series: 'nv_inference_request_success{instance="bad",model="m",version="1"}'
        values: 0x20
      - series: 'nv_inference_request_success{instance="good",model="m",version="1"}'
        values: 0x20
      - series: 'nv_inference_request_failure{instance="bad",model="m",version="1",reason="REJECTED"}'
        values: 0+10x20
      - series: 'nv_inference_request_failure{instance="good",model="m",version="1",reason="REJECTED"}'
        values: 0x20
    alert_rule_test:
      - {alertname: ShoalHighFailureRate, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalHighFailureRate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, severity: critical}
            exp_annotations: {summary: "Over 5% of requests to m on bad fail"}

  - name: "ShoalPendingWithoutExecutions: a queue that moves is quiet"
    interval: 1m
    input_series:
      - series: 'nv_inference_pending_request_count{instance="bad",model="m",version="1"}'
        values: 3x20
      - series: 'nv_inference_pending_request_count{instance="good",model="m",version="1"}'
        values: 3x20
      - series: 'nv_inference_exec_count{instance="bad",model="m",version="1"}'
        values: 7x20
      - series: 'nv_inference_exec_count{instance="good",model="m",version="1"}'
        values: 7+1x20
    alert_rule_test:
      - {alertname: ShoalPendingWithoutExecutions, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalPendingWithoutExecutions
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, version: "1", severity: critical}
            exp_annotations: {summary: "Requests wait for m on bad, and none ends"}

  - name: "ShoalPendingWithoutExecutions: an idle model is quiet"
    interval: 1m
    input_series:
      - series: 'nv_inference_pending_request_count{instance="bad",model="m",version="1"}'
        values: 1x20
      - series: 'nv_inference_pending_request_count{instance="good",model="m",version="1"}'
        values: 0x20
      - series: 'nv_inference_exec_count{instance="bad",model="m",version="1"}'
        values: 0x20
      - series: 'nv_inference_exec_count{instance="good",model="m",version="1"}'
        values: 0x20
    alert_rule_test:
      - {alertname: ShoalPendingWithoutExecutions, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalPendingWithoutExecutions
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, version: "1", severity: critical}
            exp_annotations: {summary: "Requests wait for m on bad, and none ends"}

  - name: "ShoalWorkerCrashLoop: eight workers that are replaced together are quiet"
    interval: 1m
    input_series:
      - series: 'shoal_worker_restarts_total{instance="bad",model="m",version="1"}'
        values: 0+1x20
      - series: 'shoal_worker_restarts_total{instance="good",model="m",version="1"}'
        values: 0x4 8x15
    alert_rule_test:
      - {alertname: ShoalWorkerCrashLoop, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalWorkerCrashLoop
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, version: "1", severity: critical}
            exp_annotations: {summary: "Workers of m on bad keep restarting"}

  - name: "ShoalReloadFailed: an old failure is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_model_reloads_total{instance="bad",model="m",outcome="failed"}'
        values: 0x15 1x4
      - series: 'shoal_model_reloads_total{instance="good",model="m",outcome="failed"}'
        values: 0 1x19
    alert_rule_test:
      - {alertname: ShoalReloadFailed, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalReloadFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, outcome: failed, severity: warning}
            exp_annotations: {summary: "bad could not reload m: the old one serves"}

  - name: "ShoalCanaryDemoted: a sound canary is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_canary_demoted{instance="bad",model="m",version="2"}'
        values: 0x5 1x5
      - series: 'shoal_canary_demoted{instance="good",model="m",version="2"}'
        values: 0x10
    alert_rule_test:
      - {alertname: ShoalCanaryDemoted, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalCanaryDemoted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, model: m, version: "2", severity: warning}
            exp_annotations: {summary: "m/2 on bad has lost its traffic"}

  - name: "ShoalGpuMemoryHigh: 80% is quiet"
    interval: 1m
    input_series:
      - series: 'nv_gpu_memory_used_bytes{instance="bad",gpu_uuid="GPU-1"}'
        values: 95x20
      - series: 'nv_gpu_memory_used_bytes{instance="good",gpu_uuid="GPU-1"}'
        values: 80x20
      - series: 'nv_gpu_memory_total_bytes{instance="bad",gpu_uuid="GPU-1"}'
        values: 100x20
      - series: 'nv_gpu_memory_total_bytes{instance="good",gpu_uuid="GPU-1"}'
        values: 100x20
    alert_rule_test:
      - {alertname: ShoalGpuMemoryHigh, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalGpuMemoryHigh
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, gpu_uuid: GPU-1, severity: warning}
            exp_annotations: {summary: "GPU-1 on bad uses over 90% of its memory"}

  - name: "ShoalGpuQuarantined: one that has been restored is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_gpu_healthy{instance="bad",gpu_uuid="GPU-1"}'
        values: 1 0x19
      - series: 'shoal_gpu_healthy{instance="good",gpu_uuid="GPU-1"}'
        values: 1 0 0 1x17
    alert_rule_test:
      - {alertname: ShoalGpuQuarantined, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalGpuQuarantined
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: bad, gpu_uuid: GPU-1, severity: critical}
            exp_annotations: {summary: "GPU-1 on bad is quarantined"}

  - name: "ShoalGpuMonitorDown: a short silence is quiet"
    interval: 1m
    input_series:
      - series: 'shoal_gpu_monitor_up{instance="bad"}'
        values: 0x20
      - series: 'shoal_gpu_monitor_up{instance="good"}'
        values: 1x8 0 0 1x9
    alert_rule_test:
      - {alertname: ShoalGpuMonitorDown, eval_time: 0m, exp_alerts: []}
      - alertname: ShoalGpuMonitorDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations: {summary: "NVML does not answer on bad, so faults go unseen"}
