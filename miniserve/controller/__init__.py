"""The controller, of which an instance has one. It makes what runs match what was deployed.

It imports no user code, and no request passes through it. From the top down:

    main.py        the process: sockets, clock and mailbox
    admin/         the REST API, the status, the metrics and the dashboard
    config_file.py, node_scaler.py, node_probe.py
                   tasks beside the loop: `start --config`, `start --cluster`, and dead nodes
    core.py        the loop; read this first
    membership.py, replica_reports.py, router_reports.py, telemetry.py
                   what each kind of message does
    closing.py, eviction.py
                   the order in which an instance, or one node, stops
    rollout/       applications, deployments, revisions and replicas
    cluster.py     the state that all of these share
    records.py     what is stored
"""
