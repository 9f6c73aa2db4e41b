# Three members, named after their pods. docs/installing.md makes the secrets, and founds the cluster.
apiVersion: v1
kind: Service
metadata:
  name: hedgerow-peers
spec:
  clusterIP: None
  # No founder is ready until all have met, so they must find each other before then.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: hedgerow}
  ports:
    - {name: peers, port: 7000, targetPort: peers}
---
apiVersion: v1
kind: Service
metadata:
  name: hedgerow
spec:
  selector: {app.kubernetes.io/name: hedgerow}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hedgerow
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: hedgerow}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: hedgerow
spec:
  serviceName: hedgerow-peers
  replicas: 3
  # Started in order, the first founder would wait for the others for ever.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app.kubernetes.io/name: hedgerow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: hedgerow}
    spec:
      automountServiceAccountToken: false
      # The services' variables would share the prefix of Hedgerow's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: hedgerow}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: hedgerow
          # Build packaging/Dockerfile, and put its name in your registry here.
          image: hedgerow:0.2.0
          args:
            - serve
            - /etc/hedgerow/$(POD_NAME)
            - --data=/var/lib/hedgerow/data
            - --peer-listen=0.0.0.0:7000
            - --http=0.0.0.0:8080
            - --redis=0.0.0.0:6379
            - --require-auth
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: redis, containerPort: 6379}
            - {name: peers, containerPort: 7000}
            - {name: http, containerPort: 8080}
          # /livez waits while the member recovers.
          startupProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # No subPath, which would keep renewed certificates from appearing.
            - {name: members, mountPath: /etc/hedgerow, readOnly: true}
            - {name: data, mountPath: /var/lib/hedgerow}
      volumes:
        - name: members
          projected:
            # A key that others can read is refused.
            defaultMode: 0440
            sources:
              - secret:
                  name: hedgerow-0
                  items:
                    - {key: member.toml, path: hedgerow-0/member.toml}
                    - {key: authority.crt, path: hedgerow-0/authority.crt}
                    - {key: member.crt, path: hedgerow-0/member.crt}
                    - {key: member.key, path: hedgerow-0/member.key}
              - secret:
                  name: hedgerow-1
                  items:
                    - {key: member.toml, path: hedgerow-1/member.toml}
                    - {key: authority.crt, path: hedgerow-1/authority.crt}
                    - {key: member.crt, path: hedgerow-1/member.crt}
                    - {key: member.key, path: hedgerow-1/member.key}
              - secret:
                  name: hedgerow-2
                  items:
                    - {key: member.toml, path: hedgerow-2/member.toml}
                    - {key: authority.crt, path: hedgerow-2/authority.crt}
                    - {key: member.crt, path: hedgerow-2/member.crt}
                    - {key: member.key, path: hedgerow-2/member.key}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
