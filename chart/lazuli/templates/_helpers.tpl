{{/* Helpers that name a component take (list $ "component"). */}}

{{- define "lazuli.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "lazuli.selector" -}}
app.kubernetes.io/name: lazuli
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The name and labels of a cluster-wide object. */}}
{{- define "lazuli.clusterMetadata" -}}
name: {{ include "lazuli.name" . }}
labels:
  {{- include "lazuli.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "lazuli.metadata" -}}
{{ include "lazuli.clusterMetadata" . }}
namespace: {{ (first .).Release.Namespace }}
{{- end }}

{{- define "lazuli.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "lazuli.name" . }}
    namespace: {{ (first .).Release.Namespace }}
{{- end }}

{{/* A component's ServiceAccount, bound to the ClusterRole of the same name. */}}
{{- define "lazuli.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lazuli.metadata" . | nindent 2 }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "lazuli.clusterMetadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "lazuli.name" . }}
{{ include "lazuli.subjects" . }}
{{- end }}

{{/* Takes (list $ KIND), where KIND is controller, node or disk. */}}
{{- define "lazuli.image" -}}
{{- $image := (first .).Values.image }}
{{- $repository := $image.repository | default (print $image.registry "/lazuli-" (last .)) -}}
image: "{{ $repository }}:{{ $image.tag | default (first .).Chart.AppVersion }}"
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/*
Takes a map that has defaults, and gives it as JSON without its nulls. A null removes a default, but Helm passes it on
at an upgrade with --reuse-values, and the API server would read it as an empty string or as zero.
*/}}
{{- define "lazuli.map" -}}
{{- $kept := dict }}
{{- range $key, $value := . }}
{{- if kindIs "map" $value }}
{{- $_ := set $kept $key (include "lazuli.map" $value | fromJson) }}
{{- else if not (kindIs "invalid" $value) }}
{{- $_ := set $kept $key $value }}
{{- end }}
{{- end }}
{{- toJson $kept }}
{{- end }}

{{/* The helpers below take the root context. */}}

{{/* The fields of a container's securityContext that leave it no privileges. */}}
{{- define "lazuli.unprivileged" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* For a container that talks to Azure: the path of azure.json, and the mounts and volumes behind it. */}}
{{- define "lazuli.cloudConfigPath" -}}
{{ ternary .Values.cloudConfig.hostPath "/etc/lazuli/azure.json" (empty .Values.cloudConfig.secretName) }}
{{- end }}

{{- define "lazuli.azureMounts" -}}
- name: cloud-config
  {{- /* A Secret is updated only where its whole folder is mounted. A host's folder holds the cluster's keys too. */}}
  mountPath: {{ ternary .Values.cloudConfig.hostPath "/etc/lazuli" (empty .Values.cloudConfig.secretName) | quote }}
  readOnly: true
{{- range $index, $path := .Values.cloudConfig.extraHostPaths }}
- {name: cloud-config-{{ $index }}, mountPath: {{ quote $path }}, readOnly: true}
{{- end }}
{{- if .Values.workloadIdentity }}
- name: azure-identity-token
  mountPath: /var/run/secrets/azure/tokens
  readOnly: true
{{- end }}
{{- end }}

{{/* Takes (list $ TYPE), with the hostPath type of azure.json. */}}
{{- define "lazuli.azureVolumes" -}}
{{- $type := last . }}
{{- with first . -}}
- name: cloud-config
  {{- if .Values.cloudConfig.secretName }}
  secret:
    secretName: {{ .Values.cloudConfig.secretName }}
    items: [{key: {{ .Values.cloudConfig.secretKey | quote }}, path: azure.json}]
  {{- else }}
  hostPath:
    path: {{ quote .Values.cloudConfig.hostPath }}
    type: {{ $type }}
  {{- end }}
{{- range $index, $path := .Values.cloudConfig.extraHostPaths }}
- {name: cloud-config-{{ $index }}, hostPath: {path: {{ quote $path }}}}
{{- end }}
{{- if .Values.workloadIdentity }}
- name: azure-identity-token
  projected:
    sources:
      - serviceAccountToken: {audience: "api://AzureADTokenExchange", expirationSeconds: 3600, path: azure-identity-token}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes a port. The pod is on the host's network and listens on loopback too. */}}
{{- define "lazuli.probes" -}}
livenessProbe:
  httpGet: {host: 127.0.0.1, port: {{ . }}, path: /healthz, scheme: HTTPS}
  initialDelaySeconds: 10
  timeoutSeconds: 5
readinessProbe:
  httpGet: {host: 127.0.0.1, port: {{ . }}, path: /readyz, scheme: HTTPS}
  timeoutSeconds: 5
{{- end }}
