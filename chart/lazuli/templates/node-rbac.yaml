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
{{- end }}
