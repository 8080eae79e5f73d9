apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "walpost.metadata" . | nindent 2 }}
data:
  walpost.toml: {{ toJson .Values.config }}
