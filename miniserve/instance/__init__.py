"""Finding, starting and calling an instance of miniserve.

`home.py` finds the instance that runs in a MINISERVE_HOME, and `client.py` calls its admin API.
`launch.py` starts a node's worker and sends it the `NodeSettings` of `settings.py`. The worker
starts every other process of the node, and each of those begins in `child.py`.
"""
