{{- if .Values.disk.enabled }}
{{- $it := list $ "disk-node" }}
{{- with .Values.disk.node }}
{{- $folder := print .kubeletPath "/plugins/" $.Values.disk.driverName }}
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
      # Instance metadata tells the zone and the size.
      hostNetwork: true
      {{- include "lazuli.scheduling" (list . "system-node-critical") | nindent 6 }}
      securityContext: {runAsUser: 0}
      containers:
        - name: disk
          {{- include "lazuli.image" (list $ "disk") | nindent 10 }}
          command: [lazuli, disk]
          args:
            {{- include "lazuli.disk.args" (list $ .) | nindent 12 }}
            - --nodeid=$(KUBE_NODE_NAME)
            - --enable-perf-optimization
            {{- range .extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: KUBE_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- if .useCloudConfig }}
            - {name: AZURE_CREDENTIAL_FILE, value: {{ include "lazuli.cloudConfigPath" $ | quote }}}
            {{- end }}
            {{- range .env }}
            - {{ toJson . }}
            {{- end }}
          lifecycle:
            preStop:
              exec:
                command: [lazuli, disk, --pre-stop-hook, --drivername={{ $.Values.disk.driverName }}]
          {{- include "lazuli.disk.health" . | nindent 10 }}
          resources: {{ include "lazuli.map" .resources }}
          securityContext: {privileged: true}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: pods, mountPath: {{ .kubeletPath }}/pods, mountPropagation: Bidirectional}
            - {name: plugins, mountPath: {{ .kubeletPath }}/plugins, mountPropagation: Bidirectional}
            - {name: devices, mountPath: /dev}
            {{- if .useCloudConfig }}
            {{- include "lazuli.azureMounts" $ | nindent 12 }}
            {{- end }}
            {{- range .extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
        {{- include "lazuli.disk.sidecar" (list $ "registrar" (list (print "--kubelet-registration-path=" $folder "/csi.sock"))) | nindent 8 }}
            - {name: registration, mountPath: /registration}
        {{- include "lazuli.disk.prober" (list $ .) | nindent 8 }}
      volumes:
        - {name: socket, hostPath: {path: {{ $folder }}, type: DirectoryOrCreate}}
        - {name: pods, hostPath: {path: {{ .kubeletPath }}/pods, type: Directory}}
        - {name: plugins, hostPath: {path: {{ .kubeletPath }}/plugins, type: Directory}}
        - {name: registration, hostPath: {path: {{ .kubeletPath }}/plugins_registry, type: Directory}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
        {{- if .useCloudConfig }}
        {{- /* A host without azure.json must still mount its disks. */}}
        {{- include "lazuli.azureVolumes" (list $ "FileOrCreate") | nindent 8 }}
        {{- end }}
        {{- range .extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
{{- end }}
