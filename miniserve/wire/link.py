"""A socket that carries msgpack frames.

On the wire it is a run of records: a kind, a length, and that many bytes. Frames that are sent
close together travel as one record. Each large buffer goes ahead of it, as it is, in its own.
"""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgpack

from miniserve.exceptions import ConfigError
from miniserve.wire.auth import Credentials, Handshake, LinkRefusedError, as_client

Frame = tuple[Any, ...]
Address = str | tuple[str, int]
"""The path of a Unix socket, or a host and a port."""


def _frame_limit(name: str, least: int) -> int:
    text = os.environ.get(name, "").strip() or str(2**31)
    if not text.isdecimal() or int(text) < least:
        raise ConfigError(f"{name} is {text!r}. It should be a count of bytes, at least {least}.")
    return int(text)


MAX_FRAME_BYTES = _frame_limit("MINISERVE_MAX_FRAME_BYTES", least=2**25)
INLINE_BYTES = 2**15
"""A buffer above this size travels as a Blob."""
HANDSHAKE_TIMEOUT_S = 10

_HEADER = struct.Struct(">BQ")
_FRAMES, _BUFFER, _BYTES = 1, 2, 3
_FRAMES_PER_RECORD = 256
_FRAMES_TO_HURRY = 16
# One join is quickest, but would hold a huge array twice. This many reads are up to 32 MB.
_MOST_PIECES = 128
_UNIX_SEND_BUFFER_BYTES = 2**21
_BLOB_MARK = msgpack.ExtType(0, b"")

log = logging.getLogger("miniserve")


class Blob:
    """Bytes in a frame that are written without a copy."""

    kind = _BYTES

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data = data


class Buffer(Blob):
    """A blob that arrives as a bytearray, so that an array which is built on it is writable."""

    kind = _BUFFER


def inline_or_blob(data: bytes | bytearray | memoryview) -> Any:
    """The cheapest way to put these bytes in a frame."""
    return data if len(data) <= INLINE_BYTES else Blob(data)


class Link(asyncio.Protocol):
    """Without a handshake it trusts its peer, which is right only for a socket pair."""

    def __init__(
        self,
        on_frames: Callable[[Sequence[Frame]], None],
        on_close: Callable[[], None],
        handshake: Handshake | None = None,
        on_open: Callable[[], None] = lambda: None,
    ) -> None:
        self._on_open = on_open
        self._on_frames = on_frames
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._settled = asyncio.Event()
        self._failure: Exception | None = None
        self._handshake = handshake
        self._handshake_input = b""
        self._handshake_wants = 0
        self._handshake_timer: asyncio.TimerHandle | None = None
        self.is_open = False
        self.transport: asyncio.Transport

        self.unwritten: list[Frame] = []
        """Frames that the other side cannot have had, as it was gone. Complete at `on_close`."""
        self._outgoing: list[Frame] = []
        self._pack = msgpack.Packer(default=self._write_blob, unicode_errors="replace").pack
        self._blobs: deque[bytes | bytearray] = deque()
        self._header = b""
        self._pieces: list[memoryview] = []
        """Of the record that is arriving."""
        self._buffer = bytearray()
        self._kind = self._missing = 0

    async def opened(self) -> None:
        """Wait for the handshake. Raises LinkRefusedError, or OSError if it may work later."""
        await self._settled.wait()
        if not self.is_open:
            raise self._failure or ConnectionResetError("the link closed during its handshake")

    def send(self, frame: Frame) -> None:
        outgoing = self._outgoing
        outgoing.append(frame)
        if len(outgoing) == 1:
            self._loop.call_soon(self.flush)
        elif len(outgoing) >= _FRAMES_PER_RECORD:
            self.flush()

    def send_promptly(self, frame: Frame, at_once: bool) -> None:
        """For a frame that begins or ends a call.

        Unless it is to go `at_once`, it waits for company, but only in a small group. With one
        record for each turn of the loop, the two processes would work by turns and not together.
        """
        if at_once or len(self._outgoing) >= _FRAMES_TO_HURRY:
            self._outgoing.append(frame)
            self.flush()
        else:
            self.send(frame)

    def flush(self) -> None:
        if not (self._outgoing and self.is_open):
            if self._settled.is_set():  # Frames wait for a handshake, but not once it has closed.
                self._outgoing.clear()
            return
        frames, self._outgoing = self._outgoing, []
        if not self.transport.is_closing():
            try:
                packed = self._pack(frames)
            except (TypeError, ValueError, OverflowError) as error:
                # Other calls' frames are lost with it. Closing tells them so.
                log.error("Closing a link, as a frame for it cannot be encoded: %s", error)
                self.abort()
                return
            self.transport.write(_HEADER.pack(_FRAMES, len(packed)) + packed)
        if self.transport.is_closing():  # A write that fails closes it.
            self.unwritten += frames

    def close(self) -> None:
        """Close once everything sent has been written."""
        self.flush()
        self.transport.close()

    def abort(self) -> None:
        self.transport.abort()

    def _write_blob(self, blob: object) -> msgpack.ExtType:
        if not isinstance(blob, Blob):
            raise TypeError(f"it holds a {type(blob).__name__}")
        self.transport.writelines([_HEADER.pack(blob.kind, len(blob.data)), blob.data])
        return _BLOB_MARK

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        if sock is not None and sock.family != socket.AF_UNIX:
            enable_keepalive(sock, TCP_KEEPIDLE=5, TCP_KEEPINTVL=2, TCP_USER_TIMEOUT=20_000)
        elif sock is not None:
            # A Unix socket's buffer does not grow as TCP's does, and holds less than one chunk.
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_SEND_BUFFER_BYTES)
        if self._handshake is None:
            self._open()
        else:
            self._handshake_timer = self._loop.call_later(HANDSHAKE_TIMEOUT_S, self.abort)
            greeting, self._handshake_wants = next(self._handshake)
            self.transport.write(greeting)

    def connection_lost(self, error: Exception | None) -> None:
        was_open, self.is_open = self.is_open, False
        self._settle()
        if was_open:
            self.unwritten += self._outgoing
            self._on_close()
        # Its packer and its owner refer back to it, and a proxy collects such cycles only seldom.
        del self._pack, self._on_open, self._on_frames, self._on_close

    def _open(self) -> None:
        self.is_open = True
        self._handshake = None
        self._settle()
        self._on_open()
        self.flush()

    def _settle(self) -> None:
        self._settled.set()
        if self._handshake_timer:
            self._handshake_timer.cancel()

    def _shake(self, handshake: Handshake, data: bytes) -> bytes:
        """Advance the handshake, and return what came after its end."""
        # TLS may deliver more after the close, and a handshake that has raised reads as finished.
        if self._failure:
            return b""
        data = self._handshake_input + data
        try:
            while len(data) >= (size := self._handshake_wants):
                answer, self._handshake_wants = handshake.send(data[:size])
                data = data[size:]
                self.transport.write(answer)
        except StopIteration:
            self._open()
            return data[size:]
        except LinkRefusedError as refusal:
            self._failure = refusal
            self.transport.close()
        self._handshake_input = data
        return b""

    def data_received(self, data: bytes) -> None:
        if self._handshake is not None:
            data = self._shake(self._handshake, data)
        if self._header:
            data, self._header = self._header + data, b""
        size = len(data) - _HEADER.size
        if size > 0 and not self._missing and _HEADER.unpack_from(data) == (_FRAMES, size):
            self._deliver(data[_HEADER.size :])  # Most reads are one whole record.
        else:
            self._split(memoryview(data))

    def _split(self, view: memoryview) -> None:
        while view and not self.transport.is_closing():
            if not self._missing:
                if len(view) < _HEADER.size:
                    self._header = bytes(view)
                    return
                self._kind, self._missing = kind, size = _HEADER.unpack_from(view)
                if size > MAX_FRAME_BYTES or kind not in (_FRAMES, _BYTES, _BUFFER):
                    limit = f"MINISERVE_MAX_FRAME_BYTES is {MAX_FRAME_BYTES}"
                    self._reject(f"a record of kind {kind} and {size} bytes ({limit})")
                    return
                view = view[_HEADER.size :]
            piece, view = view[: self._missing], view[self._missing :]
            self._pieces.append(piece)
            self._missing -= len(piece)
            if not self._missing or (self._kind == _BUFFER and len(self._pieces) == _MOST_PIECES):
                self._join()

    def _join(self) -> None:
        pieces, self._pieces = self._pieces, []
        if self._kind == _FRAMES:
            self._deliver(b"".join(pieces))
        elif self._kind == _BYTES:
            self._blobs.append(b"".join(pieces))
        else:
            if self._buffer:
                self._buffer += b"".join(pieces)
            else:
                self._buffer = bytearray().join(pieces)
            if not self._missing:
                self._blobs.append(self._buffer)
                self._buffer = bytearray()

    def _deliver(self, record: bytes) -> None:
        try:
            frames = msgpack.unpackb(record, use_list=False, ext_hook=self._next_blob)
            if type(frames) is not tuple or not frames:
                raise ValueError("not a list")
            for frame in frames:  # Quicker than all(), and every request comes this way twice.
                if type(frame) is not tuple:
                    raise ValueError("not a list of frames")
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            self._reject(f"bytes that are not frames ({type(error).__name__})")
        else:
            self._on_frames(frames)

    def _next_blob(self, code: int, data: bytes) -> bytes | bytearray:
        return self._blobs.popleft()

    def _reject(self, what: str) -> None:
        log.error("Closing a link that sent %s.", what)
        self.abort()


async def connect(
    address: Address,
    credentials: Credentials,
    on_frames: Callable[[Sequence[Frame]], None],
    on_close: Callable[[], None],
) -> Link:
    """Open a link. Raises LinkRefusedError, or OSError if it may work later."""
    loop = asyncio.get_running_loop()
    link = Link(on_frames, on_close, as_client(credentials.token))
    if isinstance(address, str):
        await loop.create_unix_connection(lambda: link, address)
    else:
        try:
            async with asyncio.timeout(3):
                await loop.create_connection(lambda: link, *address, ssl=credentials.client_tls)
        except ssl.SSLCertVerificationError as error:
            raise LinkRefusedError(f"its certificate is not trusted: {error}") from None
    try:
        await link.opened()
    except BaseException:
        link.abort()
        raise
    return link


def read_first_frame(sock: socket.socket) -> Frame:
    """Read a record of one frame from a blocking socket, before any loop runs."""

    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (piece := sock.recv(size - len(data))):
                raise EOFError("the link closed")
            data += piece
        return data

    _, size = _HEADER.unpack(read(_HEADER.size))
    return cast(Frame, msgpack.unpackb(read(size), use_list=False)[0])


def enable_keepalive(sock: socket.socket, **tcp_options: int) -> None:
    """The kernel's probes tell a peer that is gone from one whose loop is only busy."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in tcp_options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
