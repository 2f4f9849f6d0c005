"""The replica: a process that hosts one object of a deployment, and answers calls to it.

Start at `main.py`, which has the replica's life. It uses `loading.py` to import the user's code,
`user.py` to hold the object, `configuring.py` to apply options, and `reporting.py` and `logs.py`
for what the replica tells its worker.

A call arrives in `slots.py` and runs as an `Exchange` (`exchange.py`). `methods.py` answers handle
calls. `web.py` answers HTTP and WebSockets, through `asgi.py`, `request.py` and `encoding.py`.
`threads.py` decides whether user code runs on the event loop or in a thread.

Two modules rely on private parts of a library, and list those parts in their docstrings:
`ingress.py` for FastAPI, and `request.py` for Starlette.
"""
