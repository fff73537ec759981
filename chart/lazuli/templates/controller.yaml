{{- if .Values.controller.enabled }}
{{- $it := list $ "controller" }}
{{- with .Values.controller }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  # A new pod cannot start beside an old one: both need the host's port.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "lazuli.selector" $it | nindent 6 }}
  template:
    metadata:
      {{- include "lazuli.podMetadata" (append $it .) | nindent 6 }}
    spec:
      serviceAccountName: {{ include "lazuli.name" $it }}
      # The pod network does not work before this has handed out ranges and routes.
      hostNetwork: true
      {{- include "lazuli.scheduling" (list . "system-cluster-critical") | nindent 6 }}
      containers:
        - name: controller
          {{- include "lazuli.image" (list $ "controller") | nindent 10 }}
          command: [lazuli, controller]
          args:
            - --cloud-config={{ include "lazuli.cloudConfigPath" $ }}
            - --enable-dynamic-reloading
            - --cluster-name={{ $.Values.clusterName }}
            - --controllers=*{{ if $.Values.node.enabled }},-cloud-node{{ end }}
            - {{ print "--cluster-cidr=" .clusterCIDR | quote }}
            - {{ print "--service-cluster-ip-range=" .serviceCIDR | quote }}
            - --allocate-node-cidrs={{ .allocateNodeCIDRs }}
            - --configure-cloud-routes={{ .configureCloudRoutes }}
            - --secure-port={{ .securePort }}
            - --v={{ $.Values.logVerbosity }}
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .env }}
          ports:
            - {name: https, containerPort: {{ .securePort }}}
          {{- include "lazuli.probes" .securePort | nindent 10 }}
          resources: {{ include "lazuli.map" .resources }}
          securityContext:
            {{- include "lazuli.unprivileged" $ | nindent 12 }}
            # On a host, only root can read azure.json.
            runAsUser: {{ ternary 0 65532 (empty $.Values.cloudConfig.secretName) }}
          volumeMounts:
            {{- include "lazuli.azureMounts" $ | nindent 12 }}
            {{- range .extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "lazuli.azureVolumes" (list $ "File") | nindent 8 }}
        {{- range .extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- include "lazuli.disruptionBudget" (append $it .) }}
{{- end }}
{{- end }}
