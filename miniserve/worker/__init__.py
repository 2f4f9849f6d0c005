"""The worker, one a node. It starts, watches and stops every other process there."""
