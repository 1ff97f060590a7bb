# kubectl create secret generic tokenloom --from-literal=api-keys=KEY
# kubectl apply -f deploy/rayservice.yaml
# See docs/containers.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: tokenloom
spec:
  # After an upgrade, KubeRay deletes the old cluster this long after it stops sending it requests.
  # Its default of 60 would end open requests before drain_timeout.
  rayClusterDeletionDelaySeconds: 150
  serveConfigV2: |
    # KubeRay sends requests to every ready pod, so each needs a proxy.
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    controller_options:
      runtime_env:
        env_vars:  # configs/textgen.yaml says what they are for.
          RAY_SERVE_PROXY_USE_GRPC: "1"
          RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"
          RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
          RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
          RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
          RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
          RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
          RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: "deployments.proxy.set_up"
          RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: "deployments.controller.set_up"
    applications:
      - name: textgen
        import_path: tokenloom:build_app
        args:
          access_log: json
          endpoints:
            - task: text_generation
              model: hf:HuggingFaceTB/SmolLM2-360M-Instruct  # The one in the image.
              kwargs:
                continuous_batch_sizes: [2, 4, 8, 16, 32]
        # Serve starts a proxy only beside a replica, so these put one of each engine on every
        # worker. That leaves no room for a deploy's new ones, so half of the old ones go first.
        deployments:
          - name: ingress
            num_replicas: 2
          - name: text_generation-0-tokenizer
            num_replicas: 2
          - name: text_generation-0-prefill
            num_replicas: 2
            max_replicas_per_node: 1
            max_surge_percent: 0
            rolling_update_percentage: 0.5
            ray_actor_options: {num_cpus: 2}
          - name: text_generation-0-decode
            num_replicas: 2
            max_replicas_per_node: 1
            max_surge_percent: 0
            rolling_update_percentage: 0.5
            ray_actor_options: {num_cpus: 2}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # Keeps the engines off the head.
      template:
        spec:
          containers:
            - name: ray
              image: &image registry.example/tokenloom:0.3.0
              env: &env
                - name: TOKENLOOM_API_KEYS
                  valueFrom:
                    secretKeyRef: {name: tokenloom, key: api-keys}
                - name: TOKENLOOM_REDIS_PASSWORD  # Only for a session_store in Redis.
                  valueFrom:
                    secretKeyRef: {name: tokenloom, key: redis-password, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {cpu: "2", memory: 4Gi}
              startupProbe: &starting
                httpGet: &ray-is-alive {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &alive
                httpGet: *ray-is-alive
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              # Not the proxy: KubeRay deploys only once the head is ready, and checks that itself.
              readinessProbe:
                httpGet: *ray-is-alive
                periodSeconds: 5
                timeoutSeconds: 5
              lifecycle:
                preStop:
                  exec:
                    command: [tokenloom, drain]
          terminationGracePeriodSeconds: 150  # Above drain_timeout.
    workerGroupSpecs:
      - groupName: engines
        replicas: 2  # Change it together with the engines' num_replicas.
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray
                image: *image
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: "4", memory: 8Gi}
                  limits: {cpu: "4", memory: 8Gi}
                startupProbe: *starting
                livenessProbe: *alive
                # KubeRay's own probe asks the same, but with wget, which the image lacks.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 2
