{{/*
The settings that every component takes. An upgrade with --reuse-values has none of the values that are newer than the
release, so each may be missing.
*/}}

{{/* Takes (list $ "component" VALUES). The chart's own labels win, since the selector needs them. */}}
{{- define "lazuli.podMetadata" -}}
{{- $own := include "lazuli.selector" (initial .) | fromYaml -}}
labels: {{ merge $own (include "lazuli.strings" (last .).podLabels | fromJson) | toJson }}
{{- with (last .).podAnnotations }}
annotations: {{ include "lazuli.strings" . }}
{{- end }}
{{- end }}

{{/* Takes a map of labels or annotations, and gives it as JSON. --set makes numbers and booleans of some values. */}}
{{- define "lazuli.strings" -}}
{{- $texts := dict }}
{{- range $key, $value := include "lazuli.map" . | fromJson }}
{{- $_ := set $texts $key (kindIs "string" $value | ternary $value (toJson $value)) }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{/* Takes (list VALUES CLASS), with the priority class for values that name none. An empty name means no class. */}}
{{- define "lazuli.scheduling" -}}
{{- $class := last . }}
{{- with first . -}}
nodeSelector: {{ include "lazuli.map" .nodeSelector }}
tolerations: {{ toJson .tolerations }}
{{- with kindIs "invalid" .priorityClassName | ternary $class .priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .affinity }}
affinity: {{ include "lazuli.map" . }}
{{- end }}
{{- with .topologySpreadConstraints }}
topologySpreadConstraints: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes (list $ "component" VALUES). */}}
{{- define "lazuli.disruptionBudget" -}}
{{- $it := initial . }}
{{- with (last .).podDisruptionBudget }}
{{- if .enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  {{- if not (kindIs "invalid" .minAvailable) }}
  minAvailable: {{ toJson .minAvailable }}
  {{- else }}
  maxUnavailable: {{ kindIs "invalid" .maxUnavailable | ternary 1 .maxUnavailable | toJson }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "lazuli.selector" $it | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
