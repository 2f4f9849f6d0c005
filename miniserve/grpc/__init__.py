"""The gRPC server, a process on each node that has proxies. It needs the `grpc` extra.

It passes messages as bytes, and only a replica parses them. So it imports none of the user's code.

    services.py   reads the user's services, once, at deploy
    main.py       the process
    serving.py    one call, between its client and the router
    call.py       that call's frames
    built_in.py   health checks, reflection, and Ray Serve's own service
"""
