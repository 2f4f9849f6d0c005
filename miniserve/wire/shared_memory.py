"""Carries a link's attachments through shared memory, between two processes of one machine.

A socket copies its bytes four times, in small pieces, and wakes the reader for each piece. Here the
sender copies an attachment into blocks of a segment, and sends only the numbers of those blocks.
The receiver copies it out at once, so no object of the user's refers to shared memory.

Each direction of a link has its own segment, which belongs to the sender. It is an anonymous file
(`memfd_create`), and the receiver opens it through the sender's `/proc/PID/fd`. It has no name and
is not in `/dev/shm`, so it needs no room there, and the kernel frees it however the processes end.

The two sides exchange notes, in order with the link's other records:

    HELLO     either     This side understands notes. An older release would close the link.
    OFFER     sender     Where the segment can be opened. The first attachment causes this.
    ACCEPT    receiver   It has mapped the segment.
    REFUSE    receiver   It cannot, as from another container. The sender offers no other.
    BLOCKS    sender     An attachment is in these blocks.
    FREED     receiver   It has copied out this many more attachments.
    WITHDRAW  sender     The segment has been idle, or nearly so, and both sides unmap it.

An attachment goes through the socket whenever there is no accepted segment with room for it.
"""

import asyncio
import mmap
import os
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

IS_AVAILABLE = hasattr(os, "memfd_create")

BLOCK_BYTES = 2**18
SEGMENT_BYTES = 2**26
"""Only the blocks that have been used take memory."""
_BLOCK_COUNT = SEGMENT_BYTES // BLOCK_BYTES
IDLE_S = 5.0
_IDLE_SHARE = 0.25
"""A segment is withdrawn if for IDLE_S it has used at most this share of its highest use."""
_MIN_FREED_BLOCKS = 8
"""A FREED note wakes the sender, so it waits until this many blocks can be named."""

HELLO = 0
OFFER = 1
ACCEPT = 2
REFUSE = 3
BLOCKS = 4
FREED = 5
WITHDRAW = 6

Note = Sequence[Any]
SendNote = Callable[[Note], None]


class SharedMemory:
    """Both directions of one link. `on_attachment` gets each attachment that arrives."""

    def __init__(
        self, send_note: SendNote, on_attachment: Callable[[bytes | bytearray], None]
    ) -> None:
        def send_soon(note: Note) -> None:
            # Not while input is being read: if the peer has exited, a write closes the link.
            asyncio.get_running_loop().call_soon(send_note, note)

        self.sender = _Sender(send_note)
        self._receiver = _Receiver(send_soon)
        self._on_attachment = on_attachment
        send_soon((HELLO,))

    def handle(self, note: Note) -> None:
        """Raises LookupError, TypeError or ValueError if the note is malformed or out of order."""
        kind, *fields = note
        if kind == BLOCKS:
            self._on_attachment(self._receiver.read(*fields))
        elif kind == FREED:
            self.sender.on_freed(*fields)
        elif kind == OFFER:
            self._receiver.on_offer(*fields)
        elif kind in (ACCEPT, REFUSE):
            self.sender.on_answer(is_accepted=kind == ACCEPT)
        elif kind == WITHDRAW:
            self._receiver.on_withdraw()

    def close(self) -> None:
        self.sender.close()
        self._receiver.close()


class _Sender:
    def __init__(self, send_note: SendNote) -> None:
        self._send_note = send_note
        self._may_offer = True
        self._offered: int | None = None
        """The descriptor of a segment that the receiver has yet to accept."""
        self._segment: mmap.mmap | None = None
        self._free: list[int] = []
        """A stack, so that the same few blocks are used again and the others take no memory."""
        self._in_use: deque[list[int]] = deque()
        """The blocks of each attachment that the receiver has not freed, oldest first."""
        self._peak_blocks = 0
        """The most blocks that were in use at once, which is how many take memory."""
        self._recent_peak_blocks = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    def write(self, data: bytes | bytearray | memoryview, is_writable: bool) -> bool:
        """Send an attachment. Returns False if it must go through the socket."""
        if self._segment is None:
            if self._may_offer:
                self._offer()
            return False
        offsets = range(0, len(data), BLOCK_BYTES)
        if len(offsets) > len(self._free):
            return False
        blocks = [self._free.pop() for _ in offsets]
        view = memoryview(data)
        for block, offset in zip(blocks, offsets, strict=True):
            self._segment.seek(block * BLOCK_BYTES)
            self._segment.write(view[offset : offset + BLOCK_BYTES])
        self._in_use.append(blocks)
        self._recent_peak_blocks = max(self._recent_peak_blocks, _BLOCK_COUNT - len(self._free))
        self._send_note((BLOCKS, blocks, len(data), is_writable))
        return True

    def on_freed(self, count: int) -> None:
        if self._segment is None:
            return  # It crossed a WITHDRAW.
        for _ in range(count):
            self._free += reversed(self._in_use.popleft())

    def _offer(self) -> None:
        self._may_offer = False
        try:
            self._offered = os.memfd_create("miniserve-link")
            os.ftruncate(self._offered, SEGMENT_BYTES)
        except OSError:  # A limit or a sandbox forbids it.
            self.close()
            return
        file = os.fstat(self._offered)
        self._send_note((OFFER, os.getpid(), self._offered, file.st_dev, file.st_ino))

    def on_answer(self, is_accepted: bool) -> None:
        if self._offered is None:
            raise ValueError("no segment was offered")
        if is_accepted:
            self._segment = _map(self._offered, mmap.ACCESS_WRITE)
        os.close(self._offered)
        self._offered = None
        if self._segment is not None:
            self._free = list(reversed(range(_BLOCK_COUNT)))
            self._in_use.clear()
            self._peak_blocks = 0
            self._check_idle_later()

    def _check_idle_later(self) -> None:
        self._recent_peak_blocks = 0
        self._idle_timer = asyncio.get_running_loop().call_later(IDLE_S, self._check_idle)

    def _check_idle(self) -> None:
        self._peak_blocks = max(self._peak_blocks, self._recent_peak_blocks)
        if self._recent_peak_blocks > _IDLE_SHARE * self._peak_blocks:
            self._check_idle_later()
            return
        self.close()  # The receiver's own mapping keeps the blocks that it has yet to read.
        self._may_offer = True
        self._send_note((WITHDRAW,))

    def close(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if self._offered is not None:
            os.close(self._offered)
        if self._segment is not None:
            self._segment.close()
        self._offered = None
        self._segment = None


class _Receiver:
    def __init__(self, send_note: SendNote) -> None:
        self._send_note = send_note
        self._segment: memoryview | None = None
        self._unreported_attachments = 0
        self._unreported_blocks = 0

    def on_offer(self, pid: int, descriptor: int, device: int, inode: int) -> None:
        mapping = _map_file(f"/proc/{pid:d}/fd/{descriptor:d}", device, inode)
        if mapping is None:
            self._send_note((REFUSE,))
        else:
            self._segment = memoryview(mapping)
            self._send_note((ACCEPT,))

    def read(self, blocks: Sequence[int], size: int, is_writable: bool) -> bytes | bytearray:
        if self._segment is None:
            raise ValueError("no segment was accepted")
        pieces = []
        for block, offset in zip(blocks, range(0, size, BLOCK_BYTES), strict=True):
            start = block * BLOCK_BYTES
            pieces.append(self._segment[start : start + min(BLOCK_BYTES, size - offset)])
        empty = bytearray() if is_writable else b""
        data = empty.join(pieces)

        self._unreported_attachments += 1
        self._unreported_blocks += len(blocks)
        if self._unreported_blocks >= _MIN_FREED_BLOCKS:
            self._send_note((FREED, self._unreported_attachments))
            self._unreported_attachments = 0
            self._unreported_blocks = 0
        return data

    def on_withdraw(self) -> None:
        self.close()
        self._unreported_attachments = 0
        self._unreported_blocks = 0

    def close(self) -> None:
        self._segment = None  # The last reference, so the segment is unmapped.


def _map_file(path: str, device: int, inode: int) -> mmap.mmap | None:
    try:
        # In another PID namespace, this is the path of some other file, which must not be opened.
        file = os.stat(path)
        if (file.st_dev, file.st_ino) != (device, inode):
            return None
        with open(path, "rb") as opened:
            return _map(opened.fileno(), mmap.ACCESS_READ)
    except OSError:
        return None


def _map(descriptor: int, access: int) -> mmap.mmap | None:
    """None if the process has reached its limit of descriptors or of address space."""
    try:
        return mmap.mmap(descriptor, SEGMENT_BYTES, access=access)
    except OSError:
        return None
