# Unit tests of chart/lazuli/alerts.yaml for `promtool test rules`. Each case lists all alerts that fire.
rule_files: [../../../../chart/lazuli/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a healthy cluster raises nothing
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_services{outcome="ready"}', values: 9x180}
      - {series: 'lazuli_services{outcome="refused"}', values: 0x180}
      - {series: 'lazuli_services{outcome="waiting"}', values: 1x20 0x160}
      - {series: 'lazuli_unreachable_services{reason="EmptyPool"}', values: 0x10 1 0x169}
      - {series: 'arm_request_throttle_counter_total{subscription_id="s"}', values: 0x10 1x170}
      - {series: 'lazuli_brake_held{what="nodes"}', values: 0x180}
      - {series: 'arm_budget_remaining{bucket="reads",subscription_id="s"}', values: 200x180}
      - {series: 'arm_budget_remaining{bucket="writes",subscription_id="s"}', values: 3x180}
      - {series: 'arm_request_duration_seconds_count', values: 0+20x180}
      - {series: 'arm_request_errors_counter_total{status_code="404"}', values: 0+10x180}
      - {series: 'arm_request_errors_counter_total{status_code="500"}', values: 0+1x180}
      - {series: 'lazuli_time_to_address_seconds_bucket{le="64"}', values: 0+19x180}
      - {series: 'lazuli_time_to_address_seconds_bucket{le="256"}', values: 0+20x180}
      - {series: 'lazuli_time_to_address_seconds_bucket{le="+Inf"}', values: 0+20x180}
      - {series: 'azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume",le="100"}', values: 0+19x180}
      - {series: 'azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume",le="200"}', values: 0+20x180}
      - {series: 'azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume",le="+Inf"}', values: 0+20x180}
      - {series: 'azuredisk_csi_driver_operations_total{operation="controller_publish_volume",success="false"}', values: 0+1x180}
      - {series: 'azuredisk_csi_driver_operations_total{operation="controller_publish_volume",success="true"}', values: 0+19x180}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[3h])', eval_time: 3h, exp_samples: []}
  - name: LazuliHasNoLeader
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x4 0x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 9m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliHasNoLeader",alertstate="firing",severity="critical"}', value: 1}
  - name: LazuliBrakeHeld
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_brake_held{what="routes"}', values: 7x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 0m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliBrakeHeld",alertstate="firing",severity="critical",what="routes"}', value: 1}
  - name: LazuliAzureDenies
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'arm_request_errors_counter_total{status_code="403",error_code="AuthorizationFailed"}', values: 0+1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliAzureDenies",alertstate="firing",severity="critical",error_code="AuthorizationFailed"}', value: 1}
  - name: LazuliServicesUnreachable
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_unreachable_services{reason="SecurityRuleBlocks"}', values: 1x180}
      - {series: 'lazuli_unreachable_services{reason="EmptyPool"}', values: 0x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 1m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliServicesUnreachable",alertstate="firing",severity="critical",reason="SecurityRuleBlocks"}', value: 1}
  - name: LazuliAzureFails
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'arm_request_errors_counter_total{status_code="503"}', values: 0+1x180}
      - {series: 'arm_request_errors_counter_total', values: 0+2x180}
      - {series: 'arm_request_duration_seconds_count', values: 0+10x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliAzureFails",alertstate="firing",severity="warning"}', value: 1}
  - name: LazuliThrottled
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'arm_request_throttle_counter_total{subscription_id="s"}', values: 0+1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliThrottled",alertstate="firing",severity="warning",subscription_id="s"}', value: 1}
  - name: LazuliBudgetLow
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'arm_budget_remaining{bucket="reads",subscription_id="s"}', values: 24x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 14m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliBudgetLow",alertstate="firing",severity="warning",subscription_id="s"}', value: 1}
  - name: LazuliServicesRefused
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_services{outcome="refused"}', values: 1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 14m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliServicesRefused",alertstate="firing",severity="warning"}', value: 1}
  - name: LazuliServicesWaiting
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_services{outcome="waiting"}', values: 1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 29m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliServicesWaiting",alertstate="firing",severity="warning"}', value: 1}
  - name: LazuliSlowAddresses
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_time_to_address_seconds_bucket{le="64"}', values: 0+10x180}
      - {series: 'lazuli_time_to_address_seconds_bucket{le="256"}', values: 0+20x180}
      - {series: 'lazuli_time_to_address_seconds_bucket{le="+Inf"}', values: 0+20x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliSlowAddresses",alertstate="firing",severity="info"}', value: 1}
  - name: LazuliDriftStands
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_drifted_services', values: 1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 14m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliDriftStands",alertstate="firing",severity="warning"}', value: 1}
  - name: LazuliDriftRepeats
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_drift_total{action="repaired"}', values: 0+1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliDriftRepeats",alertstate="firing",severity="warning"}', value: 1}
  - name: LazuliOrphans
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'lazuli_orphans{kind="public_ip"}', values: 1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 119m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 120m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliOrphans",alertstate="firing",severity="info",kind="public_ip"}', value: 1}
  - name: LazuliSlowAttach
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume",le="100"}', values: 0+10x180}
      - {series: 'azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume",le="200"}', values: 0+20x180}
      - {series: 'azuredisk_csi_driver_operation_duration_seconds_bucket{operation="controller_publish_volume",le="+Inf"}', values: 0+20x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliSlowAttach",alertstate="firing",severity="warning"}', value: 1}
  - name: LazuliDiskCallsFail
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{name="cloud-controller-manager"}', values: 1x180}
      - {series: 'azuredisk_csi_driver_operations_total{operation="controller_publish_volume",success="false"}', values: 0+3x180}
      - {series: 'azuredisk_csi_driver_operations_total{operation="controller_publish_volume",success="true"}', values: 0+1x180}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 15m, exp_samples: []}
      - expr: ALERTS{alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - {labels: 'ALERTS{alertname="LazuliDiskCallsFail",alertstate="firing",severity="warning",operation="controller_publish_volume"}', value: 1}
