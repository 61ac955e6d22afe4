{{- range $group := (include "linkmap.plan" . | fromJson).groups }}
{{- /* A cluster without admission policies has no ResourceSlices that the plugin could write. */}}
{{- if and $.Values.plugin.enabled $.Values.plugin.admissionPolicy $group.dra (semverCompare ">=1.30.0" (include "linkmap.kubeVersion" $)) }}
{{- $name := include "linkmap.objectClusterName" (list $ "slices" $group) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE, DELETE], resources: [resourceslices]}
  matchConditions:
    - name: from-the-plugin
      expression: request.userInfo.username == "system:serviceaccount:{{ $.Release.Namespace }}:{{ include "linkmap.objectName" (list $ "plugin" $group) }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
  validations:
    - message: linkmap-plugin may write only its own driver's slices, for its own node
      expression: >-
        [object, oldObject].all(slice, slice == null || slice.spec.driver == "linkmap"
        && slice.spec.?nodeName.orValue("") == variables.node && slice.spec.pool.name == variables.node)
    {{- /* Otherwise one node could take the name that another needs. A dry run stores nothing. */}}
    - message: linkmap-plugin must name its slice after its node
      expression: >-
        request.operation != "CREATE" || request.?dryRun.orValue(false)
        || object.metadata.name == variables.node + "-linkmap" || size(variables.node) > 245
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
{{- end }}
