"""Asking a replica where its threads and tasks are. `replica/stack_server.py` is the other side."""

import contextlib
import os
from pathlib import Path

import anyio

from miniserve.instance.child import DUMP_STACKS_SIGNAL
from miniserve.instance.settings import NodeSettings

_ANSWER_TIMEOUT_S = 2
_DUMP_WAIT_S = 0.3
"""The fault handler writes its few lines within milliseconds."""
_MAX_BYTES = 2**20


async def read_stacks(settings: NodeSettings, pid: int) -> str:
    """Return the stacks, or else a sentence that says why there are none."""
    text = await _ask_thread(settings.stacks_socket(pid), settings.token)
    if text:
        return text
    dump = await _dump_threads(Path(settings.stacks_dump_file(pid)), pid)
    if dump:
        return f"Native code holds the GIL, so only its threads can be shown.\n{dump}"
    return f"Process {pid} does not answer. It may be paused, or only just starting or ending."


def remove_files(settings: NodeSettings, pid: int) -> None:
    for path in (settings.stacks_socket(pid), settings.stacks_dump_file(pid)):
        with contextlib.suppress(OSError):
            os.unlink(path)


async def _ask_thread(path: str, token: str) -> str:
    received = b""
    with (
        anyio.move_on_after(_ANSWER_TIMEOUT_S),
        contextlib.suppress(OSError, anyio.BrokenResourceError),
    ):
        async with await anyio.connect_unix(path) as stream:
            await stream.send(token.encode())
            async for piece in stream:
                received += piece
                if len(received) > _MAX_BYTES:
                    break
    return received.decode(errors="replace")


async def _dump_threads(path: Path, pid: int) -> str:
    try:
        os.truncate(path, 0)
        os.kill(pid, DUMP_STACKS_SIGNAL)
        await anyio.sleep(_DUMP_WAIT_S)
        return path.read_text(errors="replace").rstrip()
    except OSError:
        return ""
