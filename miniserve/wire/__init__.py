"""How miniserve's processes talk to each other.

A link (`link.py`) is a socket that carries frames, once both sides have proved that they hold the
token (`auth.py`). Links carry two kinds of traffic:

- Control messages (`messages.py`) travel over a channel (`channel.py`), to and from the controller
  and between a worker and its children.
- Request frames (`frames.py`) travel between routers and replicas, which share out slots by the
  rules in `slot_protocol.py`. Within a machine, their large bytes use `shared_memory.py`.
"""
