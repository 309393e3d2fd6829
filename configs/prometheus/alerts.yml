groups:
  - name: kvq
    rules:
      - alert: KvqErrorDrift
        expr: kvq_error_drift > 2
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The cache's error is {{ $value }} times what the profile's fit predicted
          description: The weights or the traffic differ from the fit's. Calibrate with both, and restart.

      - alert: KvqMixedFleet
        expr: >
          count by (job, model) (count by (job, model, profile_sha256, mode, recent_tokens) (kvq_info)) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The replicas of {{ $labels.model }} run {{ $value }} different profiles or modes
          description: The metric kvq_info says which replica runs which. A rollout may be stuck.

      - alert: KvqClipping
        expr: >
          sum by (instance, layer) (rate(kvq_clipped_values_total[5m]))
          > 0.01 * sum by (instance, layer) (rate(kvq_tokens_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.layer "The model" }} clips more than one value in 100 tokens'
          description: Restart with a profile for this traffic. The page at /kvq says how to get one.

      - alert: KvqQueryClipping
        expr: >
          sum by (instance, layer) (rate(kvq_q_clipped_values_total[5m]))
          > 0.01 * sum by (instance, layer) (rate(kvq_tokens_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ or $labels.layer "The model" }} clips more than one value of shaped Q in 100 tokens'
          description: Run `kvq calibrate` with --text of this traffic, and restart with its profile.

      - alert: KvqLowHeadroom
        expr: min by (instance) (kvq_headroom) < 1.1
        for: 30m
        labels: {severity: info}
        annotations:
          summary: A head has come within 10% of its scale's range, or passed it
          description: Get a profile for this traffic before the next start. The page at /kvq says how.

      - alert: KvqNonFiniteValues
        expr: sum by (instance) (increase(kvq_non_finite_values_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The model is writing NaN or infinity to its KV cache
          description: The first layer with a count in /v1/kvq/scales is nearest to the cause.

      - alert: KvqSlotsOutOfRange
        expr: sum by (instance) (increase(kvq_out_of_range_slots_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The engine asked for slots outside its cache, and those tokens were dropped

      - alert: KvqNotWriting
        expr: >
          max by (instance) (kvq_layer_written) == 0 or max by (instance) (kvq_info{mode="inactive"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: kvq writes none of this engine's layers
          description: Check --kv-cache-dtype. /v1/kvq/status gives the reason for each layer.

      - alert: KvqEndpointDown
        expr: up{job="kvq"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The kvq endpoint does not answer
          description: kvq is missing or disabled on this replica, the engine is down, or a worker is stuck.
