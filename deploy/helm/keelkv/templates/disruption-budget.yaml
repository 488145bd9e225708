{{- if .Values.disruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "keelkv.name" . }}
  labels: {{- include "keelkv.labels" . | nindent 4 }}
spec:
  # Any two pods may be one shard's copies.
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "keelkv.selector" . | nindent 6 }}
{{- end }}
