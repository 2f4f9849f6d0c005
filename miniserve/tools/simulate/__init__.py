"""The autoscaling simulator behind `miniserve simulate`.

Start at `simulator.py`, which replays a trace through `router.py` to the replicas of `replicas.py`.
`batching.py` adds batches, `nodes.py` the nodes of `--cluster`, and `timeline_plot.py` draws the
results. `scenario.py` holds all of a run but its settings, and `tuning/` searches for those.
"""
