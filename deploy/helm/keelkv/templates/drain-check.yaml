{{- /* Stops a change that would remove pods which still have duties. A rollback's hooks are those
of the revision that it returns to, so every revision carries one. */}}
{{- $name := include "keelkv.name" . }}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $shrinks := gt (dig "spec" "replicas" 0 $running | int) (include "keelkv.pods" . | int) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $name }}-is-drained
  labels: {{- include "keelkv.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-rollback{{ if $shrinks }},pre-upgrade{{ end }}
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  activeDeadlineSeconds: 240
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      {{- include "keelkv.pod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: check
          {{- include "keelkv.container" . | nindent 10 }}
          args:
            - cluster
            - scale
            - {{ $name }}-0.{{ include "keelkv.nodesHost" . }}:6379 # the one pod that is never drained
            - --shards={{ .Values.shards }}
            - --replicas={{ .Values.replicas }}
            - --check
          env: {{- include "keelkv.toolEnv" . | trim | nindent 12 }}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {cpu: 1, memory: 64Mi}
          volumeMounts: {{- include "keelkv.secretMounts" . | trim | nindent 12 }}
      volumes: {{- include "keelkv.secretVolumes" . | trim | nindent 8 }}
