"""The admin port's web application: the REST API, the status, metrics and the dashboard.

`asgi.py` assembles it. A request passes `http_protocol.py`, `access.py` and `routing.py`, and
reaches a handler in `applications.py`, `activity.py`, `prometheus.py` or `dashboard.py`. A request
that changes an application continues in `deploys.py`.

The handlers share the controller's event loop, so they read its state directly. They change it
only through its mailbox.
"""
