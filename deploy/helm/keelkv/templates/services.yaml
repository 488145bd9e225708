# Where clients start. They are then redirected to the pods themselves.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "keelkv.name" . }}
  labels: {{- include "keelkv.labels" . | nindent 4 }}
spec:
  selector: {{- include "keelkv.selector" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
    {{- if .Values.memcached.enabled }}
    - {name: memcached, port: 11211, targetPort: memcached}
    {{- end }}
---
# How nodes find each other, which they must do before they are ready.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "keelkv.name" . }}-nodes
  labels:
    {{- include "keelkv.labels" . | nindent 4 }}
    app.kubernetes.io/component: nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "keelkv.selector" . | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
    - {name: bus, port: 16379, targetPort: bus}
    - {name: http, port: 8080, targetPort: http}
