apiVersion: v1
kind: Service
metadata:
  {{- include "walpost.metadata" . | nindent 2 }}
spec:
  # Each copy has its own role and metrics, so there is nothing to balance.
  clusterIP: None
  selector:
    {{- include "walpost.selector" . | nindent 4 }}
  ports:
    - { name: http, port: 9464, targetPort: http }
