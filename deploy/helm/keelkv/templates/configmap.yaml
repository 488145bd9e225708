apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "keelkv.name" . }}
  labels: {{- include "keelkv.labels" . | nindent 4 }}
data:
  keelkv.conf: |
    {{- include "keelkv.config" . | nindent 4 }}
