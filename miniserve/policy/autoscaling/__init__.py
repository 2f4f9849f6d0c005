"""How many replicas a deployment should have. Start at `autoscaler.py`."""
