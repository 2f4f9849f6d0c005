"""What the endpoint reads in a request's body: its model, and how its conversation begins."""

import hashlib
from email.message import Message
from email.parser import BytesHeaderParser
from typing import Any

import orjson

from miniserve.llm.errors import ApiError

_PROMPT_START_LENGTH = 256
_MAX_PARTS = 100
_MAX_PART_HEADER_BYTES = 4096


class Body:
    """A JSON object or a multipart form. Raises ApiError for anything else."""

    def __init__(self, content: bytes, content_type: str) -> None:
        self.content = content
        self._fields: dict[str, Any] = {}
        self._model_span = slice(0, 0)
        """In a form, where the value of `model` is."""
        header = Message()
        header["content-type"] = content_type
        self._is_form = header.get_content_type() == "multipart/form-data"
        if self._is_form:
            self._read_form(header.get_boundary("").encode())
        else:
            self._read_json()

    def _read_json(self) -> None:
        try:
            self._fields = orjson.loads(self.content)
        except orjson.JSONDecodeError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.", "invalid_json") from None
        if not isinstance(self._fields, dict):
            raise ApiError(400, "The body should be a JSON object.", "invalid_json")

    def _read_form(self, boundary: bytes) -> None:
        """Only the parts' headers are parsed, since a part may be a long recording."""
        content = self.content
        delimiter = b"\r\n--" + boundary
        position = content.find(delimiter.lstrip())
        if not boundary or position < 0:
            raise ApiError(400, "The body is not a valid multipart form.", "invalid_form")
        for _ in range(_MAX_PARTS):
            headers_at = content.find(b"\r\n", position + 2) + 2
            blank_at = content.find(b"\r\n\r\n", headers_at, headers_at + _MAX_PART_HEADER_BYTES)
            position = content.find(delimiter, headers_at)
            if min(blank_at, position) < 0:
                return
            headers = BytesHeaderParser().parsebytes(content[headers_at:blank_at])
            if headers.get_param("name", header="content-disposition") == "model":
                self._model_span = slice(blank_at + 4, position)
                self._fields["model"] = content[self._model_span].decode(errors="replace")
                return

    @property
    def model(self) -> str | None:
        model = self._fields.get("model")
        if not isinstance(model, str | None):
            raise ApiError(400, "`model` should be a string.", "invalid_model")
        return model

    def with_model(self, name: str) -> bytes:
        if self.model is None:
            return self.content
        if not self._is_form:
            return orjson.dumps(self._fields | {"model": name})
        span = self._model_span
        return self.content[: span.start] + name.encode() + self.content[span.stop :]

    def conversation_key(self) -> str:
        """The same for every turn of a conversation. Empty if the body is no conversation."""
        fields = self._fields
        turns = fields.get("messages") or fields.get("input")
        if isinstance(turns, list) and turns and isinstance(turns[0], dict):
            roles = [isinstance(turn, dict) and turn.get("role") for turn in turns]
            start = turns[: roles.index("user") + 1] if "user" in roles else turns[:1]
        elif isinstance(fields.get("prompt"), str | list):
            start = fields["prompt"][:_PROMPT_START_LENGTH]
        else:
            return ""
        try:
            text = orjson.dumps([fields.get("system"), start], option=orjson.OPT_SORT_KEYS)
        except orjson.JSONEncodeError:  # It is nested too deeply.
            return ""
        return hashlib.sha256(text).hexdigest()
