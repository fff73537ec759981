{{- if .Values.autoscaler.enabled }}
{{- $it := list $ "autoscaler" }}
{{- with .Values.autoscaler }}
{{- if not (or .nodes .discovery) }}{{ fail "set autoscaler.nodes or autoscaler.discovery" }}{{ end }}
# It never calls the API server. The account is for workload identity and pull secrets.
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
    - {name: grpc, port: 8086, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  # Two servers would each count only their own unsent changes.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "lazuli.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "lazuli.podMetadata" (append $it .) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "lazuli.name" $it }}
      {{- include "lazuli.scheduling" (list . "system-cluster-critical") | nindent 6 }}
      containers:
        - name: autoscaler
          {{- include "lazuli.image" (list $ "controller") | nindent 10 }}
          command: [lazuli, autoscaler]
          args:
            - --cloud-config={{ include "lazuli.cloudConfigPath" $ }}
            - --address=:8086
            - --cert=/var/run/lazuli/tls/tls.crt
            - --key-cert=/var/run/lazuli/tls/tls.key
            - --ca-cert=/var/run/lazuli/tls/ca.crt
            {{- range .nodes }}
            - {{ print "--nodes=" . | quote }}
            {{- end }}
            {{- range .discovery }}
            - {{ print "--node-group-auto-discovery=" . | quote }}
            {{- end }}
            - --v={{ $.Values.logVerbosity }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .env }}
          ports:
            - {name: grpc, containerPort: 8086}
          readinessProbe:
            tcpSocket: {port: grpc}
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
        - name: tls
          secret:
            secretName: {{ required "set autoscaler.tlsSecretName" .tlsSecretName }}
        {{- range .extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- include "lazuli.disruptionBudget" (append $it .) }}
{{- end }}
{{- end }}
