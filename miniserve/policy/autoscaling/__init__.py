"""Chooses how many replicas a deployment should have.

Read `signals.py` for the inputs and the output, and then `autoscaler.py`, the entry point. It
calls one of two policies: `adaptive.py` (with `estimators.py` and `hold.py`) or `target.py`.
"""
