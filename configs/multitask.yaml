# serve run configs/multitask.yaml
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
  - name: multitask
    import_path: tokenloom:build_app
    args:
      endpoints:
        - task: text_generation
          model: hf:HuggingFaceTB/SmolLM2-360M-Instruct
          kwargs:
            continuous_batch_sizes: [2, 4]
        - task: sentiment-analysis
          name: sentiment
          model: hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
        - task: question_answering
          name: qa
          model: hf:distilbert/distilbert-base-cased-distilled-squad
        # This checkpoint is exported to ONNX, which needs: pip install '.[export]'
        - task: image_classification
          name: images
          model: hf:microsoft/resnet-50
          kwargs:
            top_k: 3
        - task: embeddings
          name: embeddings
          model: hf:sentence-transformers/all-MiniLM-L6-v2
