# One client on each node labelled fedids/site=true. It trains on the logs of that node.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fedids-client
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fedids-client
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fedids-client
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9100"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # service links would be read as FEDIDS_* options
      nodeSelector:
        fedids/site: "true"
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet creates a hostPath directory owned by root, and does not apply fsGroup to it.
        - name: own-state
          image: fedids
          command: [chown, "10001:10001", /state]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /state}
      containers:
        - name: client
          image: fedids
          args: [client, --data=/data, --state=/state, --token-file=/invitation/token, --wait=inf]
          envFrom:
            - configMapRef: {name: fedids-client}
          env:
            - name: FEDIDS_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: FEDIDS_METRICS, value: "0.0.0.0:9100"}
          ports:
            - {name: metrics, containerPort: 9100}
          startupProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: invitation, mountPath: /invitation, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          hostPath: {path: /opt/zeek/logs, type: Directory}
        - name: state # the site's identity stays with its node
          hostPath: {path: /var/lib/fedids-site, type: DirectoryOrCreate}
        - name: invitation # optional, because an enrolled site needs no token
          secret: {secretName: fedids-join, optional: true, defaultMode: 288} # 0440
        - {name: tmp, emptyDir: {}}
