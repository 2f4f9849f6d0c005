"""What a deployment's method gets in a gRPC call. The names are Ray Serve's."""

from collections.abc import AsyncIterator, Iterable
from time import monotonic
from typing import Any, NoReturn, Self

from miniserve.exceptions import gRPCStatusError

__all__ = ["RayServegRPCContext", "gRPCInputStream"]

Metadata = list[tuple[str, str | bytes]]


class RayServegRPCContext:
    """The value of a parameter named `grpc_context`. What is set applies when the method ends."""

    def __init__(self, metadata: Metadata, request_id: str, peer: dict[str, Any]) -> None:
        self._metadata = metadata
        self._request_id = request_id
        self._peer = peer
        self._began_at = monotonic()
        self._code: Any = None
        self._details = ""
        self._trailing: Metadata = []
        self._compression: Any = None

    def _value_of(self, key: str) -> Any:
        return dict(self._metadata).get(key)

    def invocation_metadata(self) -> Metadata:
        return list(self._metadata)

    def request_id(self) -> str:
        return self._request_id

    def application(self) -> Any:
        return self._value_of("application")

    def multiplexed_model_id(self) -> Any:
        return self._value_of("multiplexed_model_id")

    def traceparent(self) -> Any:
        return self._value_of("traceparent")

    def tracestate(self) -> Any:
        return self._value_of("tracestate")

    def peer(self) -> Any:
        return self._peer["peer"]

    def auth_context(self) -> dict[str, list[bytes]]:
        return {key: list(values) for key, values in self._peer.get("auth", {}).items()}

    def peer_identity_key(self) -> Any:
        return self._peer.get("identity_key")

    def peer_identities(self) -> list[bytes] | None:
        return self.auth_context().get(self.peer_identity_key())

    def time_remaining(self) -> float | None:
        """The seconds until the client's deadline, if it has one."""
        remaining_s: float | None = self._peer["remaining_s"]
        if remaining_s is None:
            return None
        return max(0, remaining_s - (monotonic() - self._began_at))

    def code(self) -> Any:
        return self._code

    def set_code(self, code: Any) -> None:
        """`code` is a `grpc.StatusCode`."""
        self._code = code

    def details(self) -> str:
        return self._details

    def set_details(self, details: str) -> None:
        self._details = details

    def trailing_metadata(self) -> Metadata:
        return [*self._trailing, ("request_id", self._request_id)]

    def set_trailing_metadata(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        self._trailing = [(key, value) for key, value in metadata if key != "request_id"]

    def set_compression(self, compression: Any) -> None:
        """It applies to the response of a method that returns one message."""
        self._compression = compression

    def abort(self, code: Any, details: str = "") -> NoReturn:
        raise gRPCStatusError(Exception(details), code, details)


class gRPCInputStream:
    """The messages of a client's stream, as an async iterator."""

    def __init__(self, messages: AsyncIterator[Any], exchange: Any) -> None:
        self.is_exhausted = False
        self._messages = messages
        self._exchange = exchange
        self._is_cancelled = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self.is_cancelled():
            raise StopAsyncIteration
        try:
            return await anext(self._messages)
        except StopAsyncIteration:
            self.is_exhausted = True
            raise

    def is_cancelled(self) -> bool:
        return self._is_cancelled or bool(self._exchange.is_cancelled)

    def cancel(self) -> None:
        """Read no further message."""
        self._is_cancelled = True
