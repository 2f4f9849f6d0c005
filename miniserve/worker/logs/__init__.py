"""The output of a node's processes."""
