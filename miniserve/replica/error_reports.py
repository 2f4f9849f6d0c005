"""Telling the controller of each exception that a handler raises, in a bounded number of messages.

The first few in a second are sent at once. The others are counted by their type and place, and each
of those groups is sent a little later as one message.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from miniserve.app.tracebacks import identify, shorten
from miniserve.wire.messages import HandlerError

_SENT_AT_ONCE_IN_A_SECOND = 5
_DELAY_S = 0.5
_MAX_WAITING_GROUPS = 20
_KEPT_REQUEST_IDS = 10
_MAX_REQUEST_ID_CHARACTERS = 200


class ErrorReporter:
    def __init__(self, replica_id: str, send: Callable[[HandlerError], None]) -> None:
        self._replica_id = replica_id
        self._send = send
        self._current_second = 0
        self._errors_this_second = 0
        self._waiting: dict[tuple[str, str], HandlerError] = {}

    def record(self, request_id: str, error: BaseException, traceback: str) -> None:
        identity = identify(error)
        message = HandlerError(
            replica_id=self._replica_id,
            request_id=_sendable(request_id[:_MAX_REQUEST_ID_CHARACTERS]),
            traceback=_sendable(shorten(traceback)),
            type=_sendable(identity.type),
            place=_sendable(identity.place),
            title=_sendable(identity.title),
        )
        second = int(monotonic())
        if second != self._current_second:
            self._current_second = second
            self._errors_this_second = 0
        self._errors_this_second += 1
        if self._errors_this_second <= _SENT_AT_ONCE_IN_A_SECOND and not self._waiting:
            self._send(message)
        else:
            self._add_to_group(message)

    def send_waiting(self) -> None:
        for message in self._waiting.values():
            self._send(message)
        self._waiting.clear()

    def _add_to_group(self, message: HandlerError) -> None:
        key = (message.type, message.place)
        earlier = self._waiting.get(key)
        if earlier is not None:
            request_ids = [*earlier.earlier_request_ids, earlier.request_id]
            message.earlier_request_ids = request_ids[-_KEPT_REQUEST_IDS:]
            message.count += earlier.count
        elif len(self._waiting) == _MAX_WAITING_GROUPS:
            self.send_waiting()
        if not self._waiting:
            asyncio.get_running_loop().call_later(_DELAY_S, self.send_waiting)
        self._waiting[key] = message


def _sendable(text: str) -> str:
    """Replace lone surrogates, which a message's JSON could not hold."""
    return text.encode(errors="replace").decode()
