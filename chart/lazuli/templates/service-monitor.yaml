{{- if (.Values.serviceMonitor).enabled }}
{{- $it := list $ "metrics" }}
{{- $ports := dict }}
{{- if .Values.controller.enabled }}
{{- $_ := set $ports "controller" (list "https" .Values.controller.securePort) }}
{{- end }}
{{- if .Values.disk.enabled }}
{{- $_ := set $ports "disk-controller" (list "metrics" .Values.disk.controller.metricsPort) }}
{{- $_ := set $ports "disk-node" (list "metrics" .Values.disk.node.metricsPort) }}
{{- end }}
# The controller signs its own certificate, so the scraper gives its token to whoever listens. This one can do no harm.
{{ include "lazuli.account" $it }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "lazuli.clusterMetadata" $it | nindent 2 }}
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
  annotations: {kubernetes.io/service-account.name: {{ include "lazuli.name" $it }}}
type: kubernetes.io/service-account-token
{{- range $component, $port := $ports }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lazuli.metadata" (list $ $component) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "lazuli.selector" (list $ $component) | nindent 4 }}
  ports:
    - {name: {{ first $port }}, port: {{ last $port }}, targetPort: {{ first $port }}}
{{- end }}
---
{{- with .Values.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{ merge (dict "labels" (include "lazuli.strings" .labels | fromJson)) (include "lazuli.metadata" $it | fromYaml) | toJson }}
spec:
  selector:
    matchLabels: {{ omit (include "lazuli.selector" $it | fromYaml) "app.kubernetes.io/component" | toJson }}
  endpoints:
    - port: https
      scheme: https
      authorization:
        credentials: {name: {{ include "lazuli.name" $it }}, key: token}
      tlsConfig: {{ .tlsConfig | default (dict "insecureSkipVerify" true) | toJson }}
      {{- with .interval }}
      interval: {{ . }}
      {{- end }}
    {{- if $.Values.disk.enabled }}
    - port: metrics
      {{- with .interval }}
      interval: {{ . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
