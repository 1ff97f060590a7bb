# serve run configs/agent.yaml
http_options:
  host: 127.0.0.1
  port: 5543

controller_options:
  runtime_env:
    env_vars:
      # These cut Serve's cost for each streamed message. They apply when Serve first starts.
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"  # Many embeddings pass 4 MiB.
      RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD: "0"
      RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP: "0"
      # Each time that Serve wakes, it takes a core from a step.
      RAY_SERVE_CONTROL_LOOP_INTERVAL_S: "0.5"
      RAY_SERVE_METRICS_EXPORT_INTERVAL_MS: "2000"
      # A replica that hangs would otherwise get the time of a whole deploy to end.
      RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS: "1"
      # Keeps a second server from sharing the port, and health checks from waiting in line.
      RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH: deployments.proxy.set_up
      # Keeps the args below, with any API key, out of Serve's log, and paces its control loop.
      RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH: deployments.controller.set_up

applications:
  - name: agent
    import_path: tokenloom:build_app
    args:
      endpoints:
        - task: text_generation
          name: granite
          model: hf:ibm-granite/granite-4.0-350m
          kwargs:
            continuous_batch_sizes: [2, 4]
        - task: embeddings
          name: embeddings
          model: hf:sentence-transformers/all-MiniLM-L6-v2
        - task: rerank
          name: rerank
          model: hf:cross-encoder/ms-marco-MiniLM-L6-v2
