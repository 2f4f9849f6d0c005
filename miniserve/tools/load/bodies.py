"""The bodies of a load test's requests, from `--data`, `--bodies` or a trace."""

import codecs
import json
import mimetypes
import os
import reprlib
import sys
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

from miniserve.exceptions import ConfigError

MAX_BODY_BYTES = 256 * 2**20
"""For one `--data`, and for all of `--bodies` together."""

_JSON = "application/json"
_BYTES = "application/octet-stream"
_TOO_LARGE = f"is over {MAX_BODY_BYTES // 2**20} MiB."
_FILES_OF_WINDOWS = ("Thumbs.db", "desktop.ini")


class Body(NamedTuple):
    content: bytes
    type: str
    """Its Content-Type, unless the user gives one."""

    @classmethod
    def of(cls, content: bytes, type_unless_json: str = _BYTES) -> "Body":
        try:
            orjson.loads(content.removeprefix(codecs.BOM_UTF8))
        except orjson.JSONDecodeError:
            return cls(content, type_unless_json)
        return cls(content, _JSON)

    def without_byte_order_mark(self) -> bytes:
        """Servers may refuse JSON that has one."""
        if self.type == _JSON:
            return self.content.removeprefix(codecs.BOM_UTF8)
        return self.content


def read_data(data: str) -> Body:
    """The body that `--data` gives: text, `@file`, or `@-` for standard input."""
    if not data.startswith("@"):
        content = data.encode(errors="surrogateescape")
        return Body.of(content, "application/x-www-form-urlencoded" if "=" in data else _BYTES)
    filename = data.removeprefix("@")
    if filename == "-":
        return Body.of(_read_within_limit(sys.stdin.buffer, "--data: '-'"))
    return Body.of(_read_file(filename, "--data"))


def read_bodies(path: Path) -> list[Body]:
    """The files of a folder in the order of their names, or the lines of a JSON Lines file."""
    bodies = _read_folder(path) if os.path.isdir(path) else _read_lines(path)
    if not bodies:
        raise ConfigError(f"--bodies: {path} is empty: it holds no bodies.")
    return bodies


def _read_folder(folder: Path) -> list[Body]:
    try:
        files = [file for file in sorted(folder.iterdir()) if _is_body_file(file)]
        size = sum(file.stat().st_size for file in files)
    except OSError as error:
        raise ConfigError(f"--bodies: cannot read {folder}: {error.strerror}.") from None
    if size > MAX_BODY_BYTES:
        raise ConfigError(f"--bodies: {folder} {_TOO_LARGE}")
    return [
        Body.of(_read_file(str(file), "--bodies"), mimetypes.guess_type(file)[0] or _BYTES)
        for file in files
    ]


def _is_body_file(file: Path) -> bool:
    return file.is_file() and not file.name.startswith(".") and file.name not in _FILES_OF_WINDOWS


def _read_lines(path: Path) -> list[Body]:
    content = _read_file(str(path), "--bodies")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ConfigError(
            f"--bodies: {path} is not text in UTF-8 or UTF-16, at byte {error.start}. "
            "Give a JSON Lines file, or a folder with a file for each body."
        ) from None

    bodies = []
    # Not `str.splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.encode(errors="replace").splitlines(), 1):
        body = Body.of(line.removeprefix(codecs.BOM_UTF8).strip())
        if body.type == _JSON:
            bodies.append(body)
        elif body.content:
            raise ConfigError(
                f"--bodies: {path}:{number}: {reprlib.repr(body.content.decode())} is not valid "
                "JSON. Write one whole body on each line."
            )
    return bodies


def _read_file(filename: str, flag: str) -> bytes:
    try:
        with open(filename, "rb") as file:
            return _read_within_limit(file, f"{flag}: {filename!r}")
    except OSError as error:
        raise ConfigError(f"{flag}: cannot read {filename!r}: {error.strerror}.") from None


def _read_within_limit(file: BinaryIO, subject: str) -> bytes:
    content = file.read(MAX_BODY_BYTES + 1)
    if len(content) > MAX_BODY_BYTES:
        raise ConfigError(f"{subject} {_TOO_LARGE}")
    return content
