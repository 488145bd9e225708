{{- /* A hook that runs only while the Secret is missing, so that no upgrade or rollback changes the password. */}}
{{- $name := include "keelkv.name" . }}
{{- if and .Values.auth.enabled (not .Values.auth.existingSecret) (not (lookup "v1" "Secret" .Release.Namespace $name)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "keelkv.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-weight: "-1"
data:
  password: {{ randAlphaNum 32 | b64enc | quote }}
{{- end }}
