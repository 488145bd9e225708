{{- $name := include "keelkv.name" . -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "keelkv.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ include "keelkv.pods" . }}
  # No pod is ready until the cluster has formed, which takes all of them.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "keelkv.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "keelkv.selector" . | fromYaml | mergeOverwrite (deepCopy .Values.podLabels) | toYaml | nindent 8 }}
      annotations:
        # Makes a change of settings restart the pods.
        keelkv/settings: {{ include "keelkv.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "keelkv.pod" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ .Values.terminationGracePeriodSeconds }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- range $key, $policy := dict "topology.kubernetes.io/zone" .Values.spread.zones "kubernetes.io/hostname" .Values.spread.hosts }}
        {{- if ne $policy "None" }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $policy }}
          labelSelector:
            matchLabels: {{- include "keelkv.selector" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: keelkv
          {{- include "keelkv.container" . | nindent 10 }}
          args:
            - /etc/keelkv/config/keelkv.conf
            - --cluster-announce-ip
            - $(POD_IP)
            - --cluster-announce-human-nodename
            - $(POD_NAME)
            - --cluster-announce-hostname
            - $(POD_NAME).{{ include "keelkv.nodesHost" . }}
            - --cluster-announce-machine
            - $(MACHINE)
            - --availability-zone
            - $(ZONE)
          env:
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: MACHINE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: ZONE, valueFrom: {fieldRef: {fieldPath: "metadata.labels['topology.kubernetes.io/zone']"}}}
            {{- include "keelkv.toolEnv" . | trim | nindent 12 }}
          ports:
            - {name: redis, containerPort: 6379}
            - {name: bus, containerPort: 16379}
            - {name: http, containerPort: 8080}
            {{- if .Values.memcached.enabled }}
            - {name: memcached, containerPort: 11211}
            {{- end }}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/keelkv/config, readOnly: true}
            {{- include "keelkv.secretMounts" . | trim | nindent 12 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: config, configMap: {name: {{ $name }}}}
        {{- include "keelkv.secretVolumes" . | trim | nindent 8 }}
  {{- if not .Values.persistence.enabled }}
        - {name: data, emptyDir: {}}
  {{- else }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.persistence.size }}
  {{- end }}
