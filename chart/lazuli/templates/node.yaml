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
      labels:
        {{- include "lazuli.selector" $it | nindent 8 }}
    spec:
      serviceAccountName: {{ include "lazuli.name" $it }}
      priorityClassName: system-node-critical
      # The Node has no pod network before it is initialised.
      hostNetwork: true
      nodeSelector: {{ include "lazuli.map" .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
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
{{- end }}
{{- end }}
