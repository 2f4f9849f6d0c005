"""The HTTP and WebSocket edge. It runs no user code."""
