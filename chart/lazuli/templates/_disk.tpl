{{/* Takes (list $ VALUES), with the values of the disk controller or of the disk node. */}}
{{- define "lazuli.disk.args" -}}
- --endpoint=unix:///csi/csi.sock
- --drivername={{ (first .).Values.disk.driverName }}
- --metrics-address=0.0.0.0:{{ (last .).metricsPort }}
- --cloud-config-secret-name=
- --v={{ (first .).Values.logVerbosity }}
{{- end }}

{{/* Takes the same. */}}
{{- define "lazuli.disk.prober" -}}
{{ include "lazuli.disk.sidecar" (list (first .) "livenessprobe" (list (print "--http-endpoint=127.0.0.1:" (last .).healthPort))) }}
{{- end }}

{{/* Takes VALUES. The driver's container is probed through the livenessprobe sidecar. */}}
{{- define "lazuli.disk.health" -}}
ports:
  - {name: metrics, containerPort: {{ .metricsPort }}}
livenessProbe:
  httpGet: {host: 127.0.0.1, port: {{ .healthPort }}, path: /healthz}
  initialDelaySeconds: 30
  periodSeconds: 30
  timeoutSeconds: 15
  failureThreshold: 5
{{- end }}

{{/* Takes (list $ NAME ARGUMENTS). It ends inside the container's volumeMounts. */}}
{{- define "lazuli.disk.sidecar" -}}
{{- $root := first . }}
{{- $sidecar := get $root.Values.disk.sidecars (index . 1) -}}
- name: {{ index . 1 }}
  image: {{ print $root.Values.disk.sidecars.repository "/" $sidecar.image | quote }}
  args: {{ concat (list "--csi-address=/csi/csi.sock") (last .) $sidecar.args | toJson }}
  resources: {{ include "lazuli.map" $root.Values.disk.sidecars.resources }}
  securityContext:
    {{- include "lazuli.unprivileged" $root | nindent 4 }}
  volumeMounts:
    - {name: socket, mountPath: /csi}
{{- end }}
