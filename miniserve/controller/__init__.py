"""The controller, of which an instance has one. It makes what runs match what was deployed.

It imports no user code, and no request passes through it. From the top down:

    main.py        the process: sockets, clock and mailbox
    admin/         the REST API, the status, the metrics and the dashboard
    core.py        the loop; read this first
    membership.py, replica_reports.py, router_reports.py, telemetry.py
                   what each kind of message does
    rollout/       applications, deployments, revisions and replicas
    cluster.py     the state that all of these share
    records.py     what is stored
"""
