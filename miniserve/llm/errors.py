"""Errors in the shape that OpenAI's clients read."""

import orjson
from starlette.responses import Response

_MAX_MESSAGE_LENGTH = 2000


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers

    def as_json(self) -> bytes:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return orjson.dumps({"error": error})

    def as_response(self) -> Response:
        return Response(self.as_json(), self.status, self.headers, "application/json")


def reshape_engine_error(status: int, body: bytes) -> bytes:
    """An error that has OpenAI's shape is left as it is."""
    message = body.decode(errors="replace")
    try:
        document = orjson.loads(body)
    except orjson.JSONDecodeError:
        document = None
    match document:
        case {"error": {"message": str()}}:
            return body
        case {"detail": str(text)} | {"message": str(text)} | {"error": str(text)}:
            message = text
    message = message[:_MAX_MESSAGE_LENGTH] or f"The engine answered with status {status}."
    return ApiError(status, message, "engine_error").as_json()
