# pip install "transformers[serving]" torch && miniserve run examples/chat.yaml
applications:
  - import_path: miniserve.llm:build_openai_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: smol
            model_source: HuggingFaceTB/SmolLM2-135M-Instruct
          llm_engine: transformers
