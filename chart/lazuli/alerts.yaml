# A Prometheus rule file. With alerts.enabled, the chart installs it as a PrometheusRule.
groups:
  - name: lazuli
    rules:
      - alert: LazuliHasNoLeader
        expr: absent(leader_election_master_status{name="cloud-controller-manager"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No controller leads, or none is scraped
          description: Services, routes and Nodes are not being kept. Look at the controller's pods and their logs.
      - alert: LazuliBrakeHeld
        expr: max by (what) (lazuli_brake_held) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The brake holds {{ $value }} removals of {{ $labels.what }}
          description: Many Nodes or machines seem to have gone at once. The controller's log says what is held.
      - alert: LazuliAzureDenies
        expr: sum by (error_code) (increase(arm_request_errors_counter_total{status_code=~"401|403"}[10m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Azure keeps denying requests with {{ $labels.error_code }}
          description: A credential has expired or a permission is missing. lazuli doctor names it.
      - alert: LazuliServicesUnreachable
        expr: max by (reason) (lazuli_unreachable_services) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} Services cannot be reached: {{ $labels.reason }}"
          description: The condition LoadBalancerReachable of each names the rule or the pool. lazuli doctor lists them.
      - alert: LazuliAzureFails
        expr: >-
          sum(rate(arm_request_errors_counter_total{status_code=~"5..|"}[10m]))
          / sum(rate(arm_request_duration_seconds_count[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to Azure fail or get no reply"
          description: Look at the controller's log, the network path to Azure, and Azure's service health.
      - alert: LazuliThrottled
        expr: sum by (subscription_id) (increase(arm_request_throttle_counter_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Azure keeps throttling requests in subscription {{ $labels.subscription_id }}
          description: Changes are delayed. Look for other clients in the subscription or with the same identity.
      - alert: LazuliBudgetLow
        expr: min by (subscription_id) (arm_budget_remaining{bucket="reads"}) < 25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value }} reads are left in subscription {{ $labels.subscription_id }}
          description: Throttling is near. Look for other clients in the subscription or with the same identity.
      - alert: LazuliServicesRefused
        expr: max(lazuli_services{outcome="refused"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} Services are refused"
          description: Each has a Warning Event with the cause, and goes on as last applied, within its present restrictions.
      - alert: LazuliServicesWaiting
        expr: max(lazuli_services{outcome="waiting"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Services have been waiting for Azure for half an hour
          description: lazuli explain NAMESPACE/NAME says what a Service waits for.
      - alert: LazuliSlowAddresses
        expr: histogram_quantile(0.9, sum by (le) (rate(lazuli_time_to_address_seconds_bucket[1h]))) > 120
        for: 15m
        labels: {severity: info}
        annotations:
          summary: One new Service in ten waits over two minutes for its address
          description: arm_operation_duration_seconds shows which of Azure's writes are slow.
      - alert: LazuliDriftStands
        expr: max(lazuli_drifted_services) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Azure differs from what {{ $value }} Services ask for
          description: The drift is not being repaired. lazuli plan shows the difference.
      - alert: LazuliDriftRepeats
        expr: sum(increase(lazuli_drift_total{action="repaired"}[1h])) > 5
        labels: {severity: warning}
        annotations:
          summary: Something keeps changing what the controller puts back
          description: Azure's activity log names the other writer.
      - alert: LazuliOrphans
        expr: max by (kind) (lazuli_orphans) > 0
        for: 2h
        labels: {severity: info}
        annotations:
          summary: "{{ $value }} orphans of kind {{ $labels.kind }} are left in Azure"
          description: They belong to no Service, and may cost money or admit traffic. lazuli doctor lists them.
      - alert: LazuliSlowAttach
        expr: >-
          histogram_quantile(0.9, sum by (le)
          (rate(azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume"}[30m]))) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One attach of a disk in ten takes over 100 seconds
          description: Pods wait for their volumes. Look for throttling, and for machines that are Failed or updating.
      - alert: LazuliDiskCallsFail
        expr: >-
          sum by (operation) (rate(azuredisk_csi_driver_operations_total{success="false"}[10m]))
          / sum by (operation) (rate(azuredisk_csi_driver_operations_total[10m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the disk driver's {{ $labels.operation }} calls fail"
          description: The Events of the claims and pods have the cause, and so has the driver's log.
