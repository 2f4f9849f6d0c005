"""The protocol between a launcher (`launch.py`) and its worker (`worker/main.py`).

The two share a socket pair, and each message is one line of JSON.

1. The launcher sends the fields of `NodeSettings` that it was given. The worker validates them,
   so that the launcher need not import pydantic.
2. The worker sends `Ready` once its node has joined the cluster.
3. A worker that cannot start or cannot go on sends `Failed`, before or after `Ready`, and exits.

If the launcher's end of the socket closes, the worker ends its node at once, without draining.
A detached worker stops watching for that when it sends `Ready`.

On a second socket pair, the worker's event loop sends back every byte that it receives. That is how
the launcher can tell whether the worker hangs.
"""

import json
from typing import Any, NamedTuple

HANG_TIMEOUT_S = 10.0
"""The default for how long a process may be silent. A busy machine delays one far less."""


class Ready(NamedTuple):
    port: int
    """The port of the node's proxies."""


class Failed(NamedTuple):
    error: str
    is_bad_input: bool
    """Whether the error was a ConfigError."""


def encode_settings(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def decode_settings(line: str) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(line)
    return fields


def encode_reply(reply: Ready | Failed) -> bytes:
    return json.dumps(reply._asdict()).encode() + b"\n"


def decode_reply(line: str) -> Ready | Failed:
    fields = json.loads(line)
    if "error" in fields:
        return Failed(**fields)
    return Ready(**fields)
