# Adds the module to a stock image that is based on Debian. The init container, whose image the
# Dockerfile builds, checks the rules and copies the module. The Secret `redis` has the key `password`.
# After a change to the ConfigMap has reached the pod, run SAFE.POLICY RELOAD.
apiVersion: v1
kind: ConfigMap
metadata:
  name: safestr-rules
data:
  ttl.rules: |
    session:* audit
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  clusterIP: None
  selector: {app: redis}
  ports:
    - port: 6379
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  selector:
    matchLabels: {app: redis}
  template:
    metadata:
      labels: {app: redis}
    spec:
      initContainers:
        - name: safestr
          image: safestr
          command: [sh, -c, "safestr check /etc/safestr/ttl.rules && cp /usr/local/lib/safestr/libsafestr.so /modules/"]
          volumeMounts:
            - {name: rules, mountPath: /etc/safestr, readOnly: true}
            - {name: modules, mountPath: /modules}
      containers:
        - name: redis
          image: redis:7.4
          args: [--requirepass, $(PASSWORD), --loadmodule, /modules/libsafestr.so, policy-file=/etc/safestr/ttl.rules]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: redis, key: password}
          volumeMounts:
            - {name: rules, mountPath: /etc/safestr, readOnly: true}
            - {name: modules, mountPath: /modules, readOnly: true}
            # The module's undo journal is in the server's directory.
            - {name: data, mountPath: /data}
      volumes:
        - name: rules
          configMap: {name: safestr-rules}
        - name: modules
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
