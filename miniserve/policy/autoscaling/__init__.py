"""Chooses how many replicas a deployment should have.

Read `signals.py` for the inputs and the output, and then `autoscaler.py`, the entry point. It
calls one of two policies: `target.py`, or `adaptive.py`, whose docstring names its other files.
"""
