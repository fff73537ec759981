{{- if (.Values.webhook).enabled }}
{{- $it := list $ "webhook" }}
{{- $name := include "lazuli.name" $it }}
{{- with .Values.webhook }}
{{- $authority := .caBundle | default "" | b64enc }}
{{- if not .tlsSecretName }}
{{- /* An upgrade keeps the certificate that the release has. */}}
{{- $data := (lookup "v1" "Secret" $.Release.Namespace $name).data }}
{{- if not $data }}
{{- $host := print $name "." $.Release.Namespace ".svc" }}
{{- $ca := genCA (print $name "-ca") 3650 }}
{{- $signed := genSignedCert $name nil (list $host) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $signed.Cert) "tls.key" (b64enc $signed.Key) }}
{{- end }}
{{- $authority = get $data "ca.crt" }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
type: kubernetes.io/tls
data: {{ toJson $data }}
---
{{- else if not (or .caBundle .annotations) }}
{{- fail "with webhook.tlsSecretName, set webhook.caBundle, or webhook.annotations that have it injected" }}
{{- end }}
# It calls neither the API server nor Azure. The account is for pull secrets.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
automountServiceAccountToken: false
{{- with $.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  selector:
    {{- include "lazuli.selector" $it | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  {{- include "lazuli.clusterMetadata" $it | nindent 2 }}
  {{- with .annotations }}
  annotations: {{ include "lazuli.strings" . }}
  {{- end }}
webhooks:
  - name: services.{{ $name }}.{{ $.Release.Namespace }}.svc
    admissionReviewVersions: [v1]
    sideEffects: None
    # The controller refuses the same settings, so nothing is lost while the webhook is down.
    failurePolicy: Ignore
    timeoutSeconds: {{ .timeoutSeconds | default 3 }}
    clientConfig:
      service: {namespace: {{ $.Release.Namespace }}, name: {{ $name }}, path: /services}
      {{- with $authority }}
      caBundle: {{ . }}
      {{- end }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [services]}
    namespaceSelector: {{ include "lazuli.map" .namespaceSelector }}
    {{- if semverCompare ">=1.28-0" $.Capabilities.KubeVersion.Version }}
    matchConditions:
      - name: load-balancers
        expression: object.spec.type == "LoadBalancer" || (oldObject != null && oldObject.spec.type == "LoadBalancer")
    {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  replicas: {{ kindIs "invalid" .replicas | ternary 2 .replicas }}
  selector:
    matchLabels:
      {{- include "lazuli.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "lazuli.podMetadata" (append $it .) | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- /* The controller's hosts are the ones that are sure to have azure.json. */}}
      {{- $placed := deepCopy . }}
      {{- range $key := list "nodeSelector" "tolerations" }}
      {{- if kindIs "invalid" (index $placed $key) }}
      {{- $_ := set $placed $key (index $.Values.controller $key) }}
      {{- end }}
      {{- end }}
      {{- include "lazuli.scheduling" (list $placed "") | nindent 6 }}
      containers:
        - name: webhook
          {{- include "lazuli.image" (list $ "controller") | nindent 10 }}
          command: [lazuli, webhook]
          args:
            - --cloud-config={{ include "lazuli.cloudConfigPath" $ }}
            - --secure-port=9443
            - --tls-cert-file=/var/run/lazuli/tls/tls.crt
            - --tls-private-key-file=/var/run/lazuli/tls/tls.key
            - --v={{ $.Values.logVerbosity }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- /* Variables can stand in for keys of azure.json, which must read as it does for the controller. */}}
          env: {{ kindIs "invalid" .env | ternary $.Values.controller.env .env | toJson }}
          ports:
            - {name: webhook, containerPort: 9443}
          livenessProbe:
            httpGet: {port: webhook, path: /healthz, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {port: webhook, path: /healthz, scheme: HTTPS}
            timeoutSeconds: 5
          resources: {{ include "lazuli.map" .resources }}
          securityContext:
            {{- include "lazuli.unprivileged" $ | nindent 12 }}
            # On a host, only root can read azure.json.
            runAsUser: {{ ternary 0 65532 (empty $.Values.cloudConfig.secretName) }}
          volumeMounts:
            {{- include "lazuli.azureMounts" $ | nindent 12 }}
            - {name: tls, mountPath: /var/run/lazuli/tls, readOnly: true}
            {{- range .extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "lazuli.azureVolumes" (list $ "File") | nindent 8 }}
        - {name: tls, secret: {secretName: {{ .tlsSecretName | default $name | quote }}}}
        {{- range .extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- include "lazuli.disruptionBudget" (append $it .) }}
{{- end }}
{{- end }}
