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
