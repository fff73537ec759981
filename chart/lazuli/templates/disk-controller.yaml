{{- if .Values.disk.enabled }}
{{- $it := list $ "disk-controller" }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ .Values.disk.driverName }}
spec:
  attachRequired: true
  podInfoOnMount: false
  fsGroupPolicy: File
---
{{- with .Values.disk.controller }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lazuli.metadata" $it | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  # A new pod cannot start beside an old one: both need the host's ports.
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
      # A managed identity comes from the host's metadata service.
      hostNetwork: true
      {{- include "lazuli.scheduling" (list . "system-cluster-critical") | nindent 6 }}
      securityContext:
        # On a host, only root can read azure.json. The sidecars share the socket's owner.
        runAsUser: {{ ternary 0 65532 (empty $.Values.cloudConfig.secretName) }}
      containers:
        - name: disk
          {{- include "lazuli.image" (list $ "disk") | nindent 10 }}
          command: [lazuli, disk]
          args:
            {{- include "lazuli.disk.args" (list $ .) | nindent 12 }}
            - --allow-empty-cloud-config=false
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: AZURE_CREDENTIAL_FILE, value: {{ include "lazuli.cloudConfigPath" $ | quote }}}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          {{- include "lazuli.disk.health" . | nindent 10 }}
          resources: {{ include "lazuli.map" .resources }}
          securityContext:
            {{- include "lazuli.unprivileged" $ | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            {{- include "lazuli.azureMounts" $ | nindent 12 }}
            {{- range .extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- /* The Leases are those of azuredisk-csi-driver's sidecars, so the two never lead at once. */}}
        {{- $leading := list "--leader-election" "--leader-election-namespace=kube-system" }}
        {{- range $name := list "provisioner" "attacher" "resizer" "snapshotter" }}
        {{- if (get $.Values.disk.sidecars $name).image }}
        {{- include "lazuli.disk.sidecar" (list $ $name $leading) | nindent 8 }}
        {{- end }}
        {{- end }}
        {{- include "lazuli.disk.prober" (list $ .) | nindent 8 }}
      volumes:
        - {name: socket, emptyDir: {}}
        {{- include "lazuli.azureVolumes" (list $ "File") | nindent 8 }}
        {{- range .extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- include "lazuli.disruptionBudget" (append $it .) }}
{{- end }}
{{- end }}
