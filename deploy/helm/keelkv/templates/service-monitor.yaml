{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "keelkv.name" . }}
  labels: {{- include "keelkv.labels" . | fromYaml | merge (deepCopy .Values.serviceMonitor.labels) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "keelkv.selector" . | nindent 6 }}
      app.kubernetes.io/component: nodes
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings:
        # The alerts and the dashboard take one job to be one cluster.
        - {action: replace, targetLabel: job, replacement: {{ .Release.Namespace }}/{{ include "keelkv.name" . }}}
      {{- if .Values.auth.enabled }}
      basicAuth:
        username: {name: {{ include "keelkv.name" . }}-monitor, key: username}
        password: {name: {{ include "keelkv.passwordSecret" . | quote }}, key: password}
      {{- end }}
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ include "keelkv.name" $ }}.{{ $.Release.Namespace }}.svc.{{ $.Values.clusterDomain }}
        ca: {secret: {name: {{ quote . }}, key: ca.crt}}
        cert: {secret: {name: {{ quote . }}, key: tls.crt}}
        keySecret: {name: {{ quote . }}, key: tls.key}
      {{- end }}
{{- if .Values.auth.enabled }}
---
# The Prometheus Operator takes even a user's name only from a Secret.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "keelkv.name" . }}-monitor
  labels: {{- include "keelkv.labels" . | nindent 4 }}
stringData:
  username: default
{{- end }}
{{- end }}
