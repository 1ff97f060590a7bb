# serve deploy configs/cluster.yaml, on a Ray cluster of two nodes or more. See docs/cluster.md.
proxy_location: HeadOnly

http_options:
  host: 127.0.0.1  # Set API keys before you open it to other machines.
  port: 5543

controller_options:
  runtime_env:
    env_vars:
      # These cut Serve's cost for each streamed message. They apply when Serve first starts.
      RAY_SERVE_PROXY_USE_GRPC: "1"
      RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH: "1073741824"  # Replies with logits pass 4 MiB.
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
  - name: textgen
    import_path: tokenloom:build_app
    args:
      endpoints:
        - task: text_generation
          model: hf:HuggingFaceTB/SmolLM2-360M-Instruct
          kwargs:
            continuous_batch_sizes: [2, 4, 8, 16, 32]
    # An engine sizes itself to its node, so each node runs at most one of each kind.
    # That may leave no room for a deploy's new replicas, so half of the old ones go first.
    deployments:
      - name: text_generation-0-tokenizer
        num_replicas: 2
        max_replicas_per_node: 1
        max_surge_percent: 0
        rolling_update_percentage: 0.5
      - name: text_generation-0-prefill
        max_replicas_per_node: 1
        max_surge_percent: 0
        rolling_update_percentage: 0.5
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          look_back_period_s: 20
          upscale_delay_s: 10
          downscale_delay_s: 300
          policy:
            policy_function: tokenloom.autoscaling:Targets
            policy_kwargs: {backlog_tokens: 2048}
      - name: text_generation-0-decode
        max_replicas_per_node: 1
        max_surge_percent: 0
        rolling_update_percentage: 0.5
        autoscaling_config:
          min_replicas: 2
          max_replicas: 8
          look_back_period_s: 20
          upscale_delay_s: 10
          downscale_delay_s: 300
          policy:
            policy_function: tokenloom.autoscaling:Targets
            policy_kwargs: {kv_use: 0.7, sequences: 32}
