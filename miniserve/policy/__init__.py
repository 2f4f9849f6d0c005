"""The decisions of the controller and the routers, as functions of plain values.

Nothing here reads a clock or does I/O: the time is an argument. The controller and the simulator
therefore run the same code, and tests need no processes.

    autoscaling/      how many replicas a deployment should have
    rollout.py        how many replicas to start and stop now
    canary.py         how many replicas each side of a canary has
    verdict.py        whether a new version is clearly worse than the old one
    outliers.py       whether a replica is clearly worse than its siblings
    waiting_line.py   which queued call goes next, and which are shed
    patience.py       how long calls may wait, judging by the clients that give up
    priority.py       how priorities share slots
    memory.py         whether to replace a replica that is over its memory limit
    problems.py       whether a deployment is failing or shedding
    stop_order.py     which replicas to stop first
    placement.py      which node a replica runs on
    resources.py      how amounts are rounded, and how GPUs are shared
    node_scaling.py   when to launch and remove nodes
    nodes.py          which nodes to launch (public)
    backlog.py        the bin packing behind `nodes.py` and `node_scaling.py`
"""
