groups:
  - name: linkmap
    rules:
      - alert: LinkmapReadingsFail
        expr: linkmap_reading_age_seconds > 60
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: No good reading for over a minute. The labels will expire.
      - alert: LinkmapLinkNarrowed
        expr: linkmap_link_lanes < max_over_time(linkmap_link_lanes[1d])
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The link between {{ $labels.card_a }} and {{ $labels.card_b }} has lost lanes.
      - alert: LinkmapNodeDegraded
        expr: linkmap_degraded == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A port or a card is at fault. `linkmap-plugin status` on the node says which.
      - alert: LinkmapDeviceUnhealthy
        expr: linkmap_devices{health="unhealthy"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A device of {{ $labels.resource }} is unhealthy.
      - alert: LinkmapSourceDown
        # The plugin may exit over this, and the kubelet then waits up to 5 minutes to restart it.
        expr: last_over_time(linkmap_source_up[6m]) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.source }} driver does not answer the plugin. Its /readyz says why.
      - alert: LinkmapNotRegistered
        expr: linkmap_registered == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The kubelet does not have {{ $labels.resource }}.
      - alert: LinkmapContainersRefused
        expr: increase(linkmap_refusals_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Pods that ask for {{ $labels.resource }} fail at admission or have their claims refused.
