{{- if .Values.node.enabled }}
{{- $it := list $ "node" }}
{{ include "lazuli.account" $it }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "lazuli.clusterMetadata" $it | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  {{- if (.Values.node.scheduledEvents).evictPods }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
{{- $labels := list
  "node.kubernetes.io/instance-type" "beta.kubernetes.io/instance-type"
  "topology.kubernetes.io/region" "failure-domain.beta.kubernetes.io/region"
  "topology.kubernetes.io/zone" "failure-domain.beta.kubernetes.io/zone"
  "topology.kubernetes.azure.com/sub-fault-domain" "topology.kubernetes.azure.com/interconnect-group" }}
{{- include "lazuli.confinement" (append $it (dict
  "taint" "node.cloudprovider.kubernetes.io/uninitialized" "labels" $labels
  "spec" (list "providerID") "status" (list "addresses") "conditions" (list "NetworkUnavailable" "VMEventScheduled"))) }}
{{- end }}
