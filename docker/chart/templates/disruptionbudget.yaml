apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "walpost.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "walpost.selector" . | nindent 6 }}
