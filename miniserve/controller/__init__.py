"""The controller, one a cluster. It imports no user code, and no request passes through it."""
