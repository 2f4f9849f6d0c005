"""The replica: a process that hosts one object of a deployment, and answers calls to it.

Start at `main.py`, which has the replica's life. It uses `loading.py` to import the user's code,
`user.py` to hold the object, `configuring.py` to apply options, and `reporting.py` and `logs.py`
for what the replica tells its worker. `interruption.py` stops a start, and `exiting.py` ends the
process. `stuck.py` and `stacks.py` notice calls that never end.

A call arrives in `slots.py` and runs as an `Exchange` (`exchange.py`). `methods.py` answers handle
calls. `web.py` answers HTTP and WebSockets, through `asgi.py`, `request.py` and `encoding.py`.
`threads.py` decides whether user code runs on the event loop or in a thread.

`ingress.py` prepares an ASGI app. For Starlette and FastAPI it uses `starlette_apps.py`, with
`route_methods.py` and `root_path.py`. `websocket.py` extends `asgi.py` to WebSockets, and
`background.py` runs the background task of a response whose client has left.

Three modules rely on private parts of a library, and name those parts: `starlette_apps.py` for
FastAPI, `request.py` for Starlette, and `exiting.py` for `threading`.
"""
