apiVersion: v1
kind: Service
metadata:
  name: fedids-server
spec:
  selector:
    app.kubernetes.io/name: fedids-server
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fedids-server
spec:
  serviceName: fedids-server
  replicas: 1 # only one server can use a state directory
  selector:
    matchLabels:
      app.kubernetes.io/name: fedids-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fedids-server
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9100"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # service links would be read as FEDIDS_* options
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch # otherwise each start makes the keys group-readable
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: fedids
          args: [server]
          envFrom:
            - configMapRef: {name: fedids-server}
          env:
            - {name: FEDIDS_STATE, value: /state}
            - {name: FEDIDS_METRICS, value: "0.0.0.0:9100"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9100}
          # The kubelet's gRPC probe has no client certificate. The metrics port opens after gRPC's.
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
