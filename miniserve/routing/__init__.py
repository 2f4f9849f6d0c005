"""The router, which takes calls to replicas. Each proxy has one, as does each user of handles.

A `Router` keeps one `DeploymentQueue` for each deployment. A `Call` that is submitted to the queue
waits there until the `Pool` can choose a replica with room, and is then sent over that replica's
`ConnectionToReplica`. A `Meter` measures the load, which the router reports to the controller.
The `Shedder` refuses the calls that would wait too long.
The `OutlierDetector` keeps calls from a replica that fails or is slow while the others are not.
During a canary, a deployment has a second queue, and `canary.py` divides the calls between the two.

Handles use `MethodCall`, `payloads` and `current`. The proxy has its own subclass of `Call`.
"""
