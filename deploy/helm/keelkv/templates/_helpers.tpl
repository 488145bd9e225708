{{/* Short enough for a StatefulSet's revision label, and for the suffixes below. */}}
{{- define "keelkv.name" -}}
{{ ternary .Release.Name (printf "%s-keelkv" .Release.Name) (contains "keelkv" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{/* The name that resolves to every pod, ready or not. */}}
{{- define "keelkv.nodesHost" -}}
{{ include "keelkv.name" . }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "keelkv.pods" -}}
{{ mul .Values.shards (add1 .Values.replicas) }}
{{- end }}

{{- define "keelkv.passwordSecret" -}}
{{ .Values.auth.existingSecret | default (include "keelkv.name" .) }}
{{- end }}

{{- define "keelkv.selector" -}}
app.kubernetes.io/name: keelkv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "keelkv.labels" -}}
{{ include "keelkv.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* What the pods of the nodes and of the tool share. */}}
{{- define "keelkv.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "keelkv.container" -}}
image: "{{ required "set image.repository to an image built from deploy/Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* With these, `keelkv cluster` needs no flags to log in. */}}
{{- define "keelkv.toolEnv" -}}
{{- if .Values.auth.enabled }}
- {name: KEELKV_PASSWORD_FILE, value: /etc/keelkv/auth/password}
{{- end }}
{{- if .Values.tls.secret }}
- {name: KEELKV_TLS, value: "true"}
- {name: KEELKV_CACERT, value: /etc/keelkv/tls/ca.crt}
- {name: KEELKV_CERT, value: /etc/keelkv/tls/tls.crt}
- {name: KEELKV_KEY, value: /etc/keelkv/tls/tls.key}
{{- end }}
{{- end }}

{{- define "keelkv.secretMounts" -}}
{{- if .Values.auth.enabled }}
- {name: auth, mountPath: /etc/keelkv/auth, readOnly: true}
{{- end }}
{{- if .Values.tls.secret }}
- {name: tls, mountPath: /etc/keelkv/tls, readOnly: true}
{{- end }}
{{- end }}

{{- define "keelkv.secretVolumes" -}}
{{- if .Values.auth.enabled }}
- name: auth
  secret: {secretName: {{ include "keelkv.passwordSecret" . | quote }}, defaultMode: 0440}
{{- end }}
{{- if .Values.tls.secret }}
- name: tls
  secret: {secretName: {{ quote .Values.tls.secret }}, defaultMode: 0440}
{{- end }}
{{- end }}

{{/* Every setting but those that differ between pods. */}}
{{- define "keelkv.config" -}}
{{- if and (hasSuffix "%" (toString .Values.maxmemory)) (not (dig "limits" "memory" "" .Values.resources)) }}
{{- fail "maxmemory is a share of resources.limits.memory, so set that, or give maxmemory as a size" }}
{{- end -}}
dir /data
http-port 8080
maxmemory {{ include "keelkv.value" .Values.maxmemory }}
cluster-enabled yes
cluster-seeds {{ include "keelkv.nodesHost" . }}:6379
cluster-shards {{ .Values.shards }}
cluster-replicas {{ .Values.replicas }}
cluster-preferred-endpoint-type {{ .Values.endpointType }}
{{- if .Values.auth.enabled }}
requirepass-file /etc/keelkv/auth/password
masterauth-file /etc/keelkv/auth/password
{{- else }}
protected-mode no
{{- end }}
{{- if .Values.tls.secret }}
port 0
tls-port 6379
tls-cluster yes
tls-replication yes
tls-cert-file /etc/keelkv/tls/tls.crt
tls-key-file /etc/keelkv/tls/tls.key
tls-ca-cert-file /etc/keelkv/tls/ca.crt
tls-auth-clients {{ include "keelkv.value" .Values.tls.authClients }}
{{- end }}
{{- if .Values.memcached.enabled }}
memcached-port 11211
memcached-tls {{ empty .Values.tls.secret | ternary "no" "yes" }}
{{- end }}
{{- range $name, $values := .Values.settings }}
{{- if has $name (list "requirepass" "masterauth" "primaryauth" "cluster-secret") }}
{{- fail (printf "settings.%s would put a password in a ConfigMap; use auth.existingSecret" $name) }}
{{- end }}
{{- if has $name (list "dir" "port" "tls-port" "http-port" "cluster-enabled" "cluster-seeds" "cluster-shards" "cluster-replicas") }}
{{- fail (printf "settings.%s is the chart's to set" $name) }}
{{- end }}
{{- range ternary $values (list $values) (kindIs "slice" $values) }}
{{ $name }} {{ include "keelkv.value" . }}
{{- end }}
{{- end }}
{{- end }}

{{/* YAML reads `yes` as a boolean, and Helm would print a large number with an exponent. */}}
{{- define "keelkv.value" -}}
{{- if kindIs "bool" . }}{{ ternary "yes" "no" . }}
{{- else if kindIs "string" . }}{{ default `""` . }}
{{- else }}{{ int64 . }}
{{- end }}
{{- end }}
