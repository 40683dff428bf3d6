# inferd behind a Service, with TLS and a token. Push an image of deploy/Containerfile, name it
# below, and make the two secrets first:
#
#   kubectl create secret generic inferd-token --from-literal=token="$(openssl rand -hex 32)"
#   kubectl create secret tls inferd-tls --cert=inferd.pem --key=inferd.key
#
# The token may only run models. To administer: kubectl exec deploy/inferd -- infer-ctl status
apiVersion: v1
kind: ConfigMap
metadata:
  name: inferd
data:
  inferd.toml: |
    listen = ["unix:/run/inferd/inferd.sock", "0.0.0.0:7070"]
    http = "0.0.0.0:8000"
    tls_cert = "tls/tls.crt"
    tls_key = "tls/tls.key"

    [tokens.clients]
    file = "token"

    [models.minilm]
    source = "hf://Xenova/all-MiniLM-L6-v2"
    pooling = "mean"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferd
spec:
  replicas: 1
  selector:
    matchLabels: {app: inferd}
  template:
    metadata:
      labels: {app: inferd}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # More than the pause below and the daemon's drain_timeout together.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: inferd
          image: registry.example.com/inferd:0.2.0
          args: [--config, /etc/inferd/inferd.toml]
          env:
            # An emptyDir is root's, so it cannot be the folder of this user's own socket.
            - {name: INFERD_ADDRESS, value: "unix:/run/inferd/inferd.sock"}
            - {name: XDG_RUNTIME_DIR, value: /tmp}
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: https, containerPort: 8000}
          # The daemon sizes its threads and its memory budget by these limits.
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          startupProbe:
            httpGet: {path: /v2/health/live, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /v2/health/live, port: https, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # Calls still come for a moment after a pod has left its Service.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: config, mountPath: /etc/inferd, readOnly: true}
            - {name: state, mountPath: /var/lib/inferd}
            - {name: cache, mountPath: /var/cache/inferd}
            - {name: run, mountPath: /run/inferd}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap: {name: inferd}
              - secret: {name: inferd-token}
              - secret:
                  name: inferd-tls
                  items:
                    - {key: tls.crt, path: tls/tls.crt}
                    - {key: tls.key, path: tls/tls.key}
        # Jobs, traces and the history end with the pod. To keep them, use a persistent volume.
        - {name: state, emptyDir: {}}
        - {name: cache, emptyDir: {}}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: inferd
spec:
  selector: {app: inferd}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
    - {name: https, port: 8000, targetPort: https}
