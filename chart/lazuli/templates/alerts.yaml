{{- if .Values.alerts.enabled }}
{{- $metadata := include "lazuli.metadata" (list $ "alerts") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{ merge (dict "labels" (deepCopy .Values.alerts.labels)) $metadata | toJson }}
spec:
  groups:
    {{- range (.Files.Get "alerts.yaml" | fromYaml).groups }}
    - name: {{ .name }}
      rules:
        {{- range .rules }}
        {{- if not (has .alert $.Values.alerts.disabled) }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
    {{- end }}
{{- end }}
