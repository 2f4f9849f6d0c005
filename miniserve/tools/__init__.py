"""Traces, the load generator, the simulator and their plots."""
