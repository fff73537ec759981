{{/*
RBAC cannot tie a pod to its own Node, so an admission policy does. Takes (list $ "component" MAY), where MAY names
the one taint that the component lifts, any taint that is its own to set and lift, and the labels, conditions and fields of the spec and the status that it sets.
Both the policy and the Node's name in a pod's token need Kubernetes 1.30.
*/}}
{{- define "lazuli.confinement" -}}
{{- $root := first . }}
{{- $it := list $root (index . 1) }}
{{- $may := last . }}
{{- if and (ne (toString $root.Values.confineNodes) "false") (semverCompare ">=1.30-0" $root.Capabilities.KubeVersion.Version) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "lazuli.clusterMetadata" $it | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:{{ $root.Release.Namespace }}:{{ include "lazuli.name" $it }}"
  validations:
    - message: a pod may change only the Node that its token names
      expression: >-
        request.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
    {{- range $path, $keys := dict "metadata" (list "labels" "managedFields") "metadata.?labels" $may.labels "spec" (append $may.spec "taints") "status" (append $may.status "conditions") }}
    - message: {{ print "of a Node's " (replace "?" "" $path) ", this pod may change only [" (join ", " $keys) "]" | quote }}
      expression: >-
        [[dyn(object.?{{ $path }}.orValue({})), dyn(oldObject.?{{ $path }}.orValue({}))]].all(both,
          both.all(one, one.all(key, key in {{ toJson $keys }} || both[0][?key] == both[1][?key])))
    {{- end }}
    {{- $own := "false" }}
    {{- with $may.ownTaint }}
    {{- $own = printf `(it.key == %q && it.effect == "NoSchedule" && it.?value.orValue("") == %q)` .key .value }}
    {{- end }}
    - message: this pod may lift only the taint {{ $may.taint }}, and add none but its own
      expression: >-
        object.?spec.?taints.orValue([]).all(it, {{ $own }} || it in oldObject.?spec.?taints.orValue([])) &&
        oldObject.?spec.?taints.orValue([]).all(it,
          {{ $own }} || it.key == {{ quote $may.taint }} || it in object.?spec.?taints.orValue([]))
    - message: {{ print "of a Node's conditions, this pod may change only [" (join ", " $may.conditions) "]" | quote }}
      expression: >-
        [[object.?status.?conditions.orValue([]), oldObject.?status.?conditions.orValue([])]].all(both,
          both.all(one, one.all(it, it.type in {{ toJson $may.conditions }} || (it in both[0] && it in both[1]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "lazuli.clusterMetadata" $it | nindent 2 }}
spec:
  policyName: {{ include "lazuli.name" $it }}
  validationActions: [Deny]
{{- end }}
{{- end }}
