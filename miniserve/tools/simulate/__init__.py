"""The autoscaling simulator behind `miniserve simulate`.

Start at `simulator.py`, which replays a trace against the replicas of `replicas.py`. `nodes.py`
adds the nodes of `--cluster`, and `timeline_plot.py` draws the results.
"""
