"""Counting the tokens in a language model's stream of server-sent events.

An event that carries text counts as one token, unless the stream reports its own count.
"""

from typing import Any

import orjson

_MAX_LINE_BYTES = 2**20
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "text", "thinking")


class TokenStream:
    """One response."""

    def __init__(self) -> None:
        self.times: list[float] = []
        """When each event with text arrived."""
        self._reported_count: int | None = None
        self._unfinished_line = b""

    @property
    def count(self) -> int:
        return self._reported_count or len(self.times)

    def feed(self, piece: bytes, now: float) -> None:
        *lines, rest = (self._unfinished_line + piece).split(b"\n")
        self._unfinished_line = rest[:_MAX_LINE_BYTES]
        for line in lines:
            if not line.startswith(b"data:"):
                continue
            try:
                event = orjson.loads(line.removeprefix(b"data:"))
            except orjson.JSONDecodeError:
                continue
            if _has_text(event):
                self.times.append(now)
            match event:
                case {"usage": {"completion_tokens": int(count)} | {"output_tokens": int(count)}}:
                    self._reported_count = count


def _has_text(event: Any) -> bool:
    """For OpenAI's chat, completions and responses, and for Anthropic's messages."""
    match event:
        case {"choices": list(choices)}:
            return any(map(_has_text, choices))
        case {"delta": dict(delta)}:
            return any(delta.get(field) for field in _TEXT_FIELDS)
        case {"delta": str(text)} | {"text": str(text), "index": _}:
            return bool(text)
    return False
