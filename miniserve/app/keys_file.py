"""Reading an application's `api_keys_file`. No key leaves this module, not even in an error."""

import json
import re
from typing import get_args

from miniserve.config.priority import NORMAL, PriorityName, parse_priority
from miniserve.exceptions import ConfigError
from miniserve.spec import ApiKey, ApiKeys

_MAX_BYTES = 4 * 2**20
_FORMAT = "Write one key a line, then an optional name, then an optional high, normal or low."


def read_keys(path: str) -> ApiKeys:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"api_keys_file: cannot read {path}: {error.strerror}.") from None
    if len(content) > _MAX_BYTES:
        raise ConfigError(f"api_keys_file: {path} is over {_MAX_BYTES // 2**20} MiB.")

    keys = ApiKeys(file=path)
    text = content.decode(json.detect_encoding(content), errors="replace")
    for number, line in enumerate(text.splitlines(), 1):
        words = _split(line)
        if not words:
            continue
        try:
            digest, key = _parse(words, default_name=f"line {number}")
            if digest in keys.by_hash:
                raise ValueError(f"this key is also that of {keys.by_hash[digest].name}")
        except ValueError as error:
            raise ConfigError(f"api_keys_file: {path}:{number}: {error}. {_FORMAT}") from None
        keys.by_hash[digest] = key
    if not keys.by_hash:
        raise ConfigError(f"api_keys_file: {path} is empty: it holds no keys. {_FORMAT}")
    return keys


def _split(line: str) -> list[str]:
    """A comment begins at a word that starts with "#". Spreadsheets separate by , or ;."""
    line = re.sub(r"(^|\s)#.*", "", line.lstrip("\ufeff"))
    return [word for word in re.split(r"[\s,;]+", line) if word]


def _parse(words: list[str], default_name: str) -> tuple[str, ApiKey]:
    secret, *rest = words
    if not re.fullmatch(r"[!-~]+", secret) or re.search(r"[\"']", secret):
        raise ValueError("a key should be printable ASCII, without quotes")
    priority = NORMAL
    if rest and rest[-1].lower() in get_args(PriorityName):
        priority = parse_priority(rest.pop().lower())
    if len(rest) > 1:
        raise ValueError("a name is one word, and only a priority may follow it")
    name = rest[0] if rest else default_name
    return ApiKeys.hash_of(secret.encode()), ApiKey(name=name, priority=priority)
