# A Ray cluster that runs sandboxes, and one URL in front of it. docs/kubernetes.md says how to use it.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: rollbox
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"
    template:
      spec:
        enableServiceLinks: false
        containers:
          - name: ray
            image: rollbox-ray
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: sandboxes
      replicas: 2
      minReplicas: 1
      maxReplicas: 100
      rayStartParams:
        # Only nodes with this resource run sandboxes, each on that many CPUs.
        resources: '"{\"rollbox\": 16}"'
      template:
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          containers:
            - name: ray
              image: rollbox-ray
              # KubeRay runs this in its shell, before `ray start`.
              command: [rollbox-enter]
              env:
                # Ray would take the sandboxes' memory for its workers', and kill the engine's actor first.
                - {name: RAY_memory_monitor_refresh_ms, value: "0"}
              # As the chart's `privilege: full`. E2B's sandboxes need it, for their second user.
              securityContext: {privileged: true, runAsUser: 0}
              resources:
                requests: {cpu: "16", memory: 64Gi}
                limits: {cpu: "16", memory: 64Gi}
              volumeMounts:
                - {name: home, mountPath: /var/lib/rollbox}
          volumes:
            - {name: home, emptyDir: {}}
    - groupName: servers
      replicas: 1
      minReplicas: 1
      maxReplicas: 10
      rayStartParams:
        num-cpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/component: rollbox-server
        spec:
          automountServiceAccountToken: false
          enableServiceLinks: false
          containers:
            - name: ray
              image: rollbox-ray
              resources:
                requests: {cpu: 500m, memory: 2Gi}
                limits: {cpu: "1", memory: 2Gi}
              volumeMounts:
                - {name: ray, mountPath: /tmp/ray}
            # A caller needs a Ray node beside it, whose sockets are in /tmp/ray.
            - name: serve
              image: rollbox-ray
              env:
                - {name: ROLLBOX_URL, value: ray}
                - {name: RAY_ADDRESS, value: "rollbox-head-svc:6379"}
                - name: ROLLBOX_TOKEN
                  valueFrom:
                    secretKeyRef: {name: rollbox-token, key: token}
              ports:
                - {name: rollbox, containerPort: 7655}
              readinessProbe:
                httpGet: {path: /healthz, port: rollbox}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              resources:
                requests: {cpu: "1", memory: 1Gi}
              volumeMounts:
                - {name: ray, mountPath: /tmp/ray}
          volumes:
            - {name: ray, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: rollbox-cluster
spec:
  selector:
    ray.io/cluster: rollbox
    app.kubernetes.io/component: rollbox-server
  ports:
    - {name: http, port: 7655, targetPort: rollbox}
