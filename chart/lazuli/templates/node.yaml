{{- if .Values.node.enabled }}
{{- $it := list $ "node" }}
{{- with .Values.node }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels:
      {{- include "lazuli.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "lazuli.podMetadata" (append $it .) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "lazuli.name" $it }}
      # The Node has no pod network before it is initialised.
      hostNetwork: true
      {{- include "lazuli.scheduling" (list . "system-node-critical") | nindent 6 }}
      containers:
        - name: node
          {{- include "lazuli.image" (list $ "node") | nindent 10 }}
          command: [lazuli, node]
          args:
            - --node-name=$(NODE_NAME)
            - --wait-routes={{ .waitRoutes }}
            - --bind-address=127.0.0.1
            - --secure-port={{ .securePort }}
            - --v={{ $.Values.logVerbosity }}
            {{- /* Only what differs from the binary's defaults is passed, so that an older image still starts. */}}
            {{- with .scheduledEvents }}
            {{- if eq (toString .enabled) "false" }}
            - --scheduled-events=false
            {{- end }}
            {{- if .evictPods }}
            - --evict-on-scheduled-event=true
            {{- end }}
            {{- if .approve }}
            - --approve-scheduled-events=true
            {{- end }}
            {{- end }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "lazuli.probes" .securePort | nindent 10 }}
          resources: {{ include "lazuli.map" .resources }}
          securityContext:
            {{- include "lazuli.unprivileged" $ | nindent 12 }}
            runAsUser: 65532
          {{- with .extraVolumeMounts }}
          volumeMounts: {{ toJson . }}
          {{- end }}
        {{- with .healthProbeProxy }}
        {{- if .enabled }}
        - name: health-probe-proxy
          {{- include "lazuli.image" (list $ "node") | nindent 10 }}
          command: [lazuli, health-probe-proxy]
          args:
            - --health-check-port={{ .healthCheckPort | default 10356 }}
            - --target-port={{ .targetPort | default 10256 }}
          ports:
            - {name: health-probe, containerPort: {{ .healthCheckPort | default 10356 }}}
          resources: {{ include "lazuli.map" .resources }}
          securityContext:
            {{- include "lazuli.unprivileged" $ | nindent 12 }}
            runAsUser: 65532
        {{- end }}
        {{- end }}
      {{- with .extraVolumes }}
      volumes: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
