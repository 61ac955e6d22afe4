rule_files: [rules.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'linkmap_reading_age_seconds', values: 0+60x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: LinkmapReadingsFail}
      - eval_time: 15m
        alertname: LinkmapReadingsFail
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: No good reading for over a minute. The labels will expire.}
  - interval: 1m
    input_series:
      - {series: 'linkmap_link_lanes{a="gpu0",b="gpu1",card_a="card3",card_b="card1"}', values: 24 24 24 4x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: LinkmapLinkNarrowed}
      - eval_time: 15m
        alertname: LinkmapLinkNarrowed
        exp_alerts:
          - exp_labels: {severity: warning, a: gpu0, b: gpu1, card_a: card3, card_b: card1}
            exp_annotations: {summary: The link between card3 and card1 has lost lanes.}
  - interval: 1m
    input_series:
      - {series: 'linkmap_degraded', values: 0 0 0 1x30}
    alert_rule_test:
      - {eval_time: 6m, alertname: LinkmapNodeDegraded}
      - eval_time: 15m
        alertname: LinkmapNodeDegraded
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "A port or a card is at fault. `linkmap-plugin status` on the node says which."}
  - interval: 1m
    input_series:
      - {series: 'linkmap_devices{resource="a.b/c",health="unhealthy"}', values: 0 0 0 1x30}
      - {series: 'linkmap_devices{resource="a.b/c",health="cordoned"}', values: 1x33}
    alert_rule_test:
      - {eval_time: 2m, alertname: LinkmapDeviceUnhealthy}
      - eval_time: 15m
        alertname: LinkmapDeviceUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, resource: a.b/c, health: unhealthy}
            exp_annotations: {summary: A device of a.b/c is unhealthy.}
  - interval: 1m
    input_series:
      - {series: 'linkmap_registered{resource="a.b/c"}', values: 1 1 1 0x30}
    alert_rule_test:
      - {eval_time: 2m, alertname: LinkmapNotRegistered}
      - eval_time: 15m
        alertname: LinkmapNotRegistered
        exp_alerts:
          - exp_labels: {severity: warning, resource: a.b/c}
            exp_annotations: {summary: The kubelet does not have a.b/c.}
  - interval: 1m
    input_series:
      - {series: 'linkmap_refusals_total{resource="a.b/c"}', values: 0x10 1x20}
    alert_rule_test:
      - {eval_time: 2m, alertname: LinkmapContainersRefused}
      - eval_time: 15m
        alertname: LinkmapContainersRefused
        exp_alerts:
          - exp_labels: {severity: warning, resource: a.b/c}
            exp_annotations: {summary: Pods that ask for a.b/c fail at admission or have their claims refused.}
  - interval: 1m
    input_series:
      - {series: 'linkmap_source_up{source="nvidia"}', values: 0x30}
      - {series: 'linkmap_source_up{source="cambricon"}', values: 0 1x30}
    alert_rule_test:
      - {eval_time: 1m, alertname: LinkmapSourceDown}
      - eval_time: 15m
        alertname: LinkmapSourceDown
        exp_alerts:
          - exp_labels: {severity: warning, source: nvidia}
            exp_annotations: {summary: The nvidia driver does not answer the plugin. Its /readyz says why.}
  - interval: 1m
    input_series:
      - {series: 'linkmap_source_up{source="nvidia"}', values: 0 0 stale _x4 0 0 stale}
    alert_rule_test:
      - eval_time: 8m
        alertname: LinkmapSourceDown
        exp_alerts:
          - exp_labels: {severity: warning, source: nvidia}
            exp_annotations: {summary: The nvidia driver does not answer the plugin. Its /readyz says why.}
      - {eval_time: 16m, alertname: LinkmapSourceDown}
