applications:
  - name: greeter
    import_path: greeter:app
    deployments:
      - name: Greeter
        num_replicas: 2
        user_config: {greeting: Hello}
