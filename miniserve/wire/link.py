"""A link: an authenticated socket that carries frames, which are tuples encoded with msgpack.

After the handshake, the bytes on the socket are a series of records. Each record is a kind, a
length, and that many bytes. Frames that are sent close together share one record.

Large byte strings skip msgpack, which would copy them. The sender wraps one in an Attachment, which
is written as a record of its own ahead of its frame. The frame holds a placeholder, and the
receiver replaces each placeholder with the oldest attachment that it has not used yet. Within a
machine, `shared_memory.py` can carry the attachments in place of the socket.
"""

import asyncio
import contextlib
import logging
import os
import select
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

import msgpack

from miniserve.exceptions import ConfigError
from miniserve.wire import shared_memory, sockets
from miniserve.wire.auth import Credentials, Handshake, LinkRefusedError, as_client

Frame = tuple[Any, ...]
Address = str | tuple[str, int]
"""The path of a Unix socket, or a host and a port."""


def _byte_count_from_env(name: str, default: int, minimum: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < minimum:
        raise ConfigError(f"{name} is {text!r}. It should be a count of bytes, at least {minimum}.")
    return int(text)


MAX_FRAME_BYTES = _byte_count_from_env("MINISERVE_MAX_FRAME_BYTES", default=2**31, minimum=2**25)
"""A link that receives a larger record is closed."""
INLINE_BYTES = 2**15
"""A byte string above this size travels as an Attachment."""
HANDSHAKE_TIMEOUT_S = 10
_TCP_CONNECT_TIMEOUT_S = 3

_RECORD_HEADER = struct.Struct(">BQ")  # The kind and the length.
_FRAMES_RECORD = 1
_WRITABLE_RECORD = 2
_ATTACHMENT_RECORD = 3
_NOTE_RECORD = 4  # For `shared_memory.py`.
_RECORD_KINDS = (_FRAMES_RECORD, _WRITABLE_RECORD, _ATTACHMENT_RECORD, _NOTE_RECORD)
_ATTACHMENT_PLACEHOLDER = msgpack.ExtType(0, b"")

# How many frames may wait for a write in `send`, and in `send_promptly`.
_MAX_COALESCED_FRAMES = 256
_MAX_COALESCED_PROMPT_FRAMES = 16
# Joining a WritableAttachment's pieces once at the end is quickest, but would hold a huge array
# twice. So they are joined after this many reads, which are at most 32 MB.
_MAX_BUFFER_PIECES = 128
# A Unix socket's buffer does not grow as TCP's does, and by default holds less than one chunk of a
# stream. This size holds a stream's whole window.
_UNIX_SEND_BUFFER_BYTES = 2**21
_PEER_CHECK_S = 4

log = logging.getLogger("miniserve")


class Attachment:
    """Bytes in a frame that are written without a copy. They arrive as `bytes`."""

    record_kind = _ATTACHMENT_RECORD

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self.data = data


class WritableAttachment(Attachment):
    """Bytes that arrive as a bytearray, so that an array which is built on them is writable."""

    record_kind = _WRITABLE_RECORD


def inline_or_attach(data: bytes | bytearray | memoryview) -> Any:
    """Return the cheapest form in which to put these bytes in a frame."""
    if len(data) <= INLINE_BYTES:
        return data
    return Attachment(data)


class Link(asyncio.Protocol):
    """One end of a link. With no handshake it trusts its peer, which suits only a socket pair.

    `on_frames` gets the frames of each record. If it raises, the event loop logs the exception and
    closes the link. `on_close` is called only if `on_open` was.
    """

    def __init__(
        self,
        on_frames: Callable[[Sequence[Frame]], None],
        on_close: Callable[[], None],
        handshake: Handshake | None = None,
        on_open: Callable[[], None] = lambda: None,
    ) -> None:
        self.is_open = False
        self.transport: asyncio.Transport
        self.unwritten: list[Frame] = []
        """Frames that were never written because the link had failed. Complete at `on_close`."""
        self._on_open = on_open
        self._on_frames = on_frames
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._peer_timer: asyncio.TimerHandle | None = None
        self.can_share_memory = False
        self._shared_memory: shared_memory.SharedMemory | None = None

        # The handshake.
        self._handshake = handshake
        self._handshake_input = b""
        self._handshake_read_size = 0
        self._handshake_timer: asyncio.TimerHandle | None = None
        self._handshake_ended = asyncio.Event()
        self._refusal: LinkRefusedError | None = None

        # Sending.
        self._outgoing: list[Frame] = []
        self._prompt_count = 0
        """How many of those came from `send_promptly`."""
        self._pack = msgpack.Packer(default=self._write_attachment, unicode_errors="replace").pack

        # Receiving.
        self._wants_input = True
        """False once this side has closed the link. After a failed write, input still counts."""
        self._attachments: deque[bytes | bytearray] = deque()
        """Attachments that have arrived ahead of their frames."""
        self._partial_header = b""
        self._record_kind = 0
        self._record_pieces: list[memoryview] = []
        self._record_missing_bytes = 0
        self._partial_buffer = bytearray()

    # Opening and closing.

    async def opened(self) -> None:
        """Wait for the handshake. Raises LinkRefusedError, or OSError if a retry may work."""
        await self._handshake_ended.wait()
        if self._refusal is not None:
            raise self._refusal
        if not self.is_open:
            raise ConnectionResetError("the link closed during its handshake")

    def close(self) -> None:
        """Close once everything sent has been written."""
        self._wants_input = False
        self.flush()
        self.transport.close()

    def abort(self) -> None:
        """Close at once, and drop what has not been written."""
        self._wants_input = False
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        if sock is not None:
            self._set_up_socket(sock)
        if self._handshake is None:
            self._open()
        else:
            self._handshake_timer = self._loop.call_later(HANDSHAKE_TIMEOUT_S, self.abort)
            greeting, self._handshake_read_size = next(self._handshake)
            self.transport.write(greeting)

    def connection_lost(self, error: Exception | None) -> None:
        was_open = self.is_open
        self.is_open = False
        self._end_handshake()
        if self._peer_timer is not None:
            self._peer_timer.cancel()
        if self._shared_memory is not None:
            self._shared_memory.close()
            self._shared_memory = None
        if was_open:
            self.unwritten += self._outgoing
            self._on_close()
        # These refer back to the link, and a proxy seldom collects reference cycles.
        del self._pack, self._on_open, self._on_frames, self._on_close

    def _set_up_socket(self, sock: socket.socket) -> None:
        if sock.family == socket.AF_UNIX:
            self.can_share_memory = shared_memory.IS_AVAILABLE
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _UNIX_SEND_BUFFER_BYTES)
        else:
            sockets.enable_keepalive(sock, **sockets.LINK_KEEPALIVE)
            self._peer_timer = self._loop.call_later(_PEER_CHECK_S, self._check_peer, sock)

    def _check_peer(self, sock: socket.socket) -> None:
        with contextlib.suppress(OSError):  # The socket has just been closed.
            if sockets.is_peer_lost(sock):
                self.abort()
            else:
                self._peer_timer = self._loop.call_later(_PEER_CHECK_S, self._check_peer, sock)

    def _advance_handshake(self, handshake: Handshake, data: bytes) -> bytes:
        """Feed `data` to the handshake, and return the bytes that follow the handshake's end."""
        # TLS may deliver more data after a refusal. A generator that has raised would then raise
        # StopIteration, which must not be taken for success.
        if self._refusal is not None:
            return b""
        data = self._handshake_input + data
        try:
            while len(data) >= self._handshake_read_size:
                step_input = data[: self._handshake_read_size]
                data = data[self._handshake_read_size :]
                output, self._handshake_read_size = handshake.send(step_input)
                self.transport.write(output)
        except StopIteration:
            self._open()
            return data
        except LinkRefusedError as refusal:
            self._refusal = refusal
            self.transport.close()
        self._handshake_input = data
        return b""

    def _open(self) -> None:
        self.is_open = True
        self._handshake = None
        self._end_handshake()
        self._on_open()
        self.flush()

    def _end_handshake(self) -> None:
        self._handshake_ended.set()
        if self._handshake_timer is not None:
            self._handshake_timer.cancel()

    # Shared memory.

    def share_memory(self) -> None:
        """Use shared memory in both directions. Call it only if the peer `can_share_memory`."""
        if self.can_share_memory and self.is_open and self._shared_memory is None:
            self._shared_memory = shared_memory.SharedMemory(
                self._write_note, self._attachments.append
            )

    def _write_note(self, note: shared_memory.Note) -> None:
        if not self.transport.is_closing():
            packed = msgpack.packb(note)
            self.transport.write(_RECORD_HEADER.pack(_NOTE_RECORD, len(packed)) + packed)

    def _deliver_note(self, record: bytes) -> None:
        self.share_memory()
        try:
            if self._shared_memory is None:
                raise ValueError("this link cannot share memory")
            self._shared_memory.handle(msgpack.unpackb(record))
        except (LookupError, TypeError, ValueError) as error:
            self._reject(f"a bad note about shared memory ({error})")

    # Sending.

    def send(self, frame: Frame) -> None:
        """Queue a frame. Queued frames are written together in the next loop iteration."""
        outgoing = self._outgoing
        outgoing.append(frame)
        if len(outgoing) == 1:
            self._loop.call_soon(self.flush)
        elif len(outgoing) >= _MAX_COALESCED_FRAMES:
            self.flush()

    def send_promptly(self, frame: Frame, at_once: bool) -> None:
        """Send a frame that begins or ends a call: `at_once`, or coalesced with a few others.

        With only one write for each loop iteration, each process would be idle while the other
        works through its frames.
        """
        outgoing = self._outgoing
        outgoing.append(frame)
        self._prompt_count += 1
        if at_once or self._prompt_count > _MAX_COALESCED_PROMPT_FRAMES:
            self.flush()
        elif len(outgoing) == 1:
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        """Write the queued frames as one record."""
        if not self._outgoing:
            return
        if not self.is_open:
            # Frames wait for the handshake, but are dropped once the link has closed.
            if self._handshake_ended.is_set():
                self._outgoing.clear()
            return
        frames = self._outgoing
        self._outgoing = []
        self._prompt_count = 0
        if not self.transport.is_closing():
            try:
                packed = self._pack(frames)
            except (TypeError, ValueError, OverflowError) as error:
                # Other calls' frames are lost too. Closing the link makes those calls fail.
                log.error("Closing a link, as a frame for it cannot be encoded: %s", error)
                self.abort()
                return
            self.transport.write(_RECORD_HEADER.pack(_FRAMES_RECORD, len(packed)) + packed)
        # Checked again, because a write that fails closes the transport.
        if self.transport.is_closing():
            self.unwritten += frames

    def _write_attachment(self, attachment: object) -> msgpack.ExtType:
        """Called by msgpack for each value that it cannot encode."""
        if not isinstance(attachment, Attachment):
            raise TypeError(f"it holds a {type(attachment).__name__}")
        shared = self._shared_memory
        is_writable = attachment.record_kind == _WRITABLE_RECORD
        if shared is None or not shared.sender.write(attachment.data, is_writable):
            header = _RECORD_HEADER.pack(attachment.record_kind, len(attachment.data))
            self.transport.writelines([header, attachment.data])
        return _ATTACHMENT_PLACEHOLDER

    # Receiving.

    def data_received(self, data: bytes) -> None:
        if self._handshake is not None:
            data = self._advance_handshake(self._handshake, data)
        if self._partial_header:
            data = self._partial_header + data
            self._partial_header = b""
        size = len(data) - _RECORD_HEADER.size
        if (
            size > 0
            and not self._record_missing_bytes
            and _RECORD_HEADER.unpack_from(data) == (_FRAMES_RECORD, size)
        ):
            # Most reads are exactly one record of frames, which needs no reassembly.
            self._deliver_frames(data[_RECORD_HEADER.size :])
        else:
            self._read_records(memoryview(data))

    def _read_records(self, data: memoryview) -> None:
        """Consume bytes that may begin and end anywhere within a record."""
        while data and self._wants_input:
            if not self._record_missing_bytes:
                if len(data) < _RECORD_HEADER.size:
                    self._partial_header = bytes(data)
                    return
                if not self._begin_record(data):
                    return
                data = data[_RECORD_HEADER.size :]
            piece = data[: self._record_missing_bytes]
            data = data[len(piece) :]
            self._add_piece(piece)

    def _begin_record(self, data: memoryview) -> bool:
        """Read the header at the start of `data`. Returns False if that has closed the link."""
        kind, size = _RECORD_HEADER.unpack_from(data)
        self._record_kind = kind
        self._record_missing_bytes = size
        if size > MAX_FRAME_BYTES or kind not in _RECORD_KINDS:
            limit = f"MINISERVE_MAX_FRAME_BYTES is {MAX_FRAME_BYTES}"
            self._reject(f"a record of kind {kind} and {size} bytes ({limit})")
            return False
        return True

    def _add_piece(self, piece: memoryview) -> None:
        self._record_pieces.append(piece)
        self._record_missing_bytes -= len(piece)
        is_complete = self._record_missing_bytes == 0
        if self._record_kind == _WRITABLE_RECORD:
            if is_complete or len(self._record_pieces) == _MAX_BUFFER_PIECES:
                self._extend_buffer(is_complete)
        elif is_complete:
            record = b"".join(self._record_pieces)
            self._record_pieces = []
            if self._record_kind == _FRAMES_RECORD:
                self._deliver_frames(record)
            elif self._record_kind == _NOTE_RECORD:
                self._deliver_note(record)
            else:
                self._attachments.append(record)

    def _extend_buffer(self, is_complete: bool) -> None:
        if self._partial_buffer:
            self._partial_buffer += b"".join(self._record_pieces)
        else:
            self._partial_buffer = bytearray().join(self._record_pieces)  # Saves one copy.
        self._record_pieces = []
        if is_complete:
            self._attachments.append(self._partial_buffer)
            self._partial_buffer = bytearray()

    def _deliver_frames(self, record: bytes) -> None:
        try:
            frames = msgpack.unpackb(record, use_list=False, ext_hook=self._take_attachment)
            if type(frames) is not tuple or not frames:
                raise ValueError("not a list")
            for frame in frames:  # Quicker than all(), and every request comes this way twice.
                if type(frame) is not tuple:
                    raise ValueError("not a list of frames")
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            self._reject(f"bytes that are not frames ({type(error).__name__})")
        else:
            self._on_frames(frames)

    def _take_attachment(self, code: int, data: bytes) -> bytes | bytearray:
        """Called by msgpack for each placeholder."""
        return self._attachments.popleft()

    def _reject(self, description: str) -> None:
        log.error("Closing a link that sent %s.", description)
        self.abort()


async def connect(
    address: Address,
    credentials: Credentials,
    on_frames: Callable[[Sequence[Frame]], None],
    on_close: Callable[[], None],
) -> Link:
    """Open a link. Raises LinkRefusedError, or OSError if a retry may work.

    `on_frames` may be called before this returns.
    """
    loop = asyncio.get_running_loop()
    link = Link(on_frames, on_close, as_client(credentials.token))
    if isinstance(address, str):
        await loop.create_unix_connection(lambda: link, address)
    else:
        try:
            async with asyncio.timeout(_TCP_CONNECT_TIMEOUT_S):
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
    """Read a record that holds one frame from a blocking socket, before any event loop runs."""
    _, size = _RECORD_HEADER.unpack(_read_exactly(sock, _RECORD_HEADER.size))
    frames: Sequence[Frame] = msgpack.unpackb(_read_exactly(sock, size), use_list=False)
    return frames[0]


def write_frame(sock: socket.socket, frame: Frame) -> None:
    """Write a record that holds one frame. No event loop may have anything to write to `sock`."""
    packed = msgpack.packb([frame])
    data = _RECORD_HEADER.pack(_FRAMES_RECORD, len(packed)) + packed
    while data:
        select.select([], [sock], [])  # A loop that has the socket has made it non-blocking.
        data = data[os.write(sock.fileno(), data) :]


def _read_exactly(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        piece = sock.recv(size - len(data))
        if not piece:
            raise EOFError("the link closed")
        data += piece
    return data
