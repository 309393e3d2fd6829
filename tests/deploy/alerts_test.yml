rule_files: [../../configs/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'kvq_tokens_total{instance="a", layer="loud"}', values: 0+1000x40}
      - {series: 'kvq_tokens_total{instance="a", layer="quiet"}', values: 0+1000x40}
      - {series: 'kvq_clipped_values_total{instance="a", layer="loud", head="0"}', values: 0+20x40}
      - {series: 'kvq_clipped_values_total{instance="a", layer="quiet", head="0"}', values: 0+5x40}
      - {series: 'kvq_q_clipped_values_total{instance="a", layer="loud"}', values: 0+5x40}
      - {series: 'kvq_q_clipped_values_total{instance="a", layer="quiet"}', values: 0+20x40}
      - {series: 'kvq_headroom{instance="a", layer="quiet"}', values: 3x40}
      - {series: 'kvq_non_finite_values_total{instance="a"}', values: 0x37 4x3}
      - {series: 'kvq_out_of_range_slots_total{instance="a"}', values: 0x40}
      - {series: 'kvq_layer_written{instance="a"}', values: 1x40}
      - {series: 'kvq_layer_written{instance="b"}', values: 0x40}
    promql_expr_test:
      - expr: count by (alertname, instance, layer) (ALERTS{alertstate="firing"})
        eval_time: 39m
        exp_samples:
          - {labels: '{alertname="KvqClipping", instance="a", layer="loud"}', value: 1}
          - {labels: '{alertname="KvqQueryClipping", instance="a", layer="quiet"}', value: 1}
          - {labels: '{alertname="KvqNonFiniteValues", instance="a"}', value: 1}
          - {labels: '{alertname="KvqNotWriting", instance="b"}', value: 1}
  - interval: 1m
    input_series:
      - {series: 'kvq_info{job="kvq", instance="a", model="mixed", profile_sha256="1", mode="attention"}', values: 1x70}
      - {series: 'kvq_info{job="kvq", instance="b", model="mixed", profile_sha256="2", mode="attention"}', values: 1x70}
      - {series: 'kvq_info{job="kvq", instance="c", model="modes", profile_sha256="1", mode="attention"}', values: 1x70}
      - {series: 'kvq_info{job="kvq", instance="d", model="modes", profile_sha256="1", mode="inactive"}', values: 1x70}
      - {series: 'kvq_info{job="kvq", instance="e", model="alike", profile_sha256="3", mode="kvq4"}', values: 1x70}
      - {series: 'kvq_info{job="kvq", instance="f", model="alike", profile_sha256="3", mode="kvq4"}', values: 1x70}
      - {series: 'kvq_error_drift{instance="e"}', values: 1.2x70}
      - {series: 'kvq_error_drift{instance="f"}', values: 3x70}
      - {series: 'up{job="kvq", instance="g"}', values: 0x70}
      # With per_layer=false.
      - {series: 'kvq_tokens_total{instance="h"}', values: 0+1000x70}
      - {series: 'kvq_clipped_values_total{instance="h", tensor="k"}', values: 0+20x70}
    promql_expr_test:
      - expr: count by (alertname, instance, model) (ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - {labels: '{alertname="KvqMixedFleet", model="mixed"}', value: 1}
          - {labels: '{alertname="KvqMixedFleet", model="modes"}', value: 1}
          - {labels: '{alertname="KvqNotWriting", instance="d"}', value: 1}
          - {labels: '{alertname="KvqErrorDrift", instance="f"}', value: 1}
          - {labels: '{alertname="KvqEndpointDown", instance="g"}', value: 1}
          - {labels: '{alertname="KvqClipping", instance="h"}', value: 1}
