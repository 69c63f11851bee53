# Values for the prometheus-adapter chart, which offer the metrics that this chart's autoscalers read.
rules:
  custom:
    # A pod with `onePod` has a series for each of its stages, and each request is in one of them.
    - seriesQuery: '{__name__=~"vllm:num_requests_waiting|triptych_encoder_backlog",namespace!="",pod!=""}'
      resources: &resources
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
    # Here every stage counts the same requests.
    - seriesQuery: 'triptych_requests_in_flight{namespace!="",pod!=""}'
      resources: *resources
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
