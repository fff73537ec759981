{{- if (.Values.dashboard).enabled }}
{{- with .Values.dashboard }}
{{- $own := include "lazuli.metadata" (list $ "dashboard") | fromYaml }}
{{- $labels := include "lazuli.strings" (.labels | default (dict "grafana_dashboard" "1")) | fromJson }}
{{- $given := dict "labels" $labels "annotations" (include "lazuli.strings" .annotations | fromJson) }}
apiVersion: v1
kind: ConfigMap
metadata: {{ merge $given (dict "namespace" (.namespace | default $.Release.Namespace)) $own | toJson }}
data:
  lazuli.json: {{ $.Files.Get "dashboard.json" | toJson }}
{{- end }}
{{- end }}
