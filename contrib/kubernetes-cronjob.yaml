# Sweeps a server that has no module, each night. `safestr` is the image that the Dockerfile builds,
# and the Secret `safestr` has the key `password`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: safestr-sweep-rules
data:
  ttl.rules: |
    session:* repair ttl 30d sweep
---
# `safestr undo` needs the journal, so it must outlive the pod.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: safestr-journal
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: safestr-sweep
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A retry would get a new allowance of --max-changes.
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsUser: 999
            fsGroup: 999
          containers:
            - name: sweep
              image: safestr
              command: [safestr, sweep, /etc/safestr/ttl.rules, "redis://sweeper@redis:6379"]
              args: [--min-idle, 7d, --max-changes, "100000", --rate, "20000", --journal, /var/lib/safestr/journal, --yes]
              env:
                - name: REDISCLI_AUTH
                  valueFrom:
                    secretKeyRef: {name: safestr, key: password}
              volumeMounts:
                - {name: rules, mountPath: /etc/safestr, readOnly: true}
                - {name: journal, mountPath: /var/lib/safestr}
          volumes:
            - name: rules
              configMap: {name: safestr-sweep-rules}
            - name: journal
              persistentVolumeClaim: {claimName: safestr-journal}
