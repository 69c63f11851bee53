# Prometheus rules. The chart replaces SELECTOR with the labels of its release.
groups:
  - name: triptych
    rules:
      - alert: TriptychStageDown
        expr: max by (model_name, peer) (triptych_usable_replicas{SELECTOR}) == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has no usable {{ $labels.peer }}."}
      - alert: TriptychServerErrors
        expr: >-
          sum(rate(triptych_http_responses_total{status=~"5..",SELECTOR}[5m]))
          / sum(rate(triptych_http_responses_total{SELECTOR}[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Over 5% of requests fail with a 5xx status."}
      - alert: TriptychOverloaded
        expr: >-
          sum(rate(triptych_http_responses_total{status="429",SELECTOR}[5m]))
          / sum(rate(triptych_http_responses_total{SELECTOR}[5m])) > 0.01
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Over 1% of requests are refused for a full queue or for max-queue-time."}
      - alert: TriptychEncoderQueueSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (le, model_name) (rate(triptych_encoder_queue_time_seconds_bucket{SELECTOR}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Media waits over 10 s for an encoder of {{ $labels.model_name }}. Add encoders."}
      - alert: TriptychDecoderQueueSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (le, model_name) (rate(vllm:request_queue_time_seconds_bucket{SELECTOR}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Requests wait over 10 s for a decoder of {{ $labels.model_name }}. Add decoders."}
      - alert: TriptychKVCacheFull
        expr: sum by (model_name) (rate(vllm:num_preemptions_total{SELECTOR}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} keeps preempting requests. Raise kv-cache-memory-bytes."}
      - alert: TriptychReplicasLost
        expr: sum by (model_name, peer) (increase(triptych_failovers_total{SELECTOR}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} keeps losing a {{ $labels.peer }}."}
