"""Checking a request's bearer token, and answering a request that has no valid one."""

import orjson

from miniserve.spec import ApiKey, ApiKeys
from miniserve.wire.frames import Headers

# In OpenAI's shape, whose clients are the usual ones to send a key.
_REFUSAL = orjson.dumps(
    {
        "error": {
            "message": "The API key is missing or wrong. Send `Authorization: Bearer KEY`.",
            "type": "invalid_request_error",
            "param": None,
            "code": "invalid_api_key",
        }
    }
)
_REFUSAL_HEADERS = (
    (b"content-type", b"application/json"),
    (b"www-authenticate", b"Bearer"),
    (b"access-control-allow-origin", b"*"),
)


def find_key(keys: ApiKeys, headers: dict[bytes, bytes]) -> ApiKey | None:
    """Only hashes are compared, so the time that this takes reveals nothing of a key."""
    scheme, _, secret = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer":
        return None
    return keys.by_hash.get(ApiKeys.hash_of(secret.strip()))


def answer_stranger(method: bytes, headers: dict[bytes, bytes]) -> tuple[int, Headers, bytes]:
    """A browser's preflight never has a key. It is allowed here, so that it wakes no replica.

    That gives a page nothing: its real request needs a key, and the application's own CORS headers.
    """
    origin = headers.get(b"origin")
    wanted_method = headers.get(b"access-control-request-method")
    if method != b"OPTIONS" or not origin or not wanted_method:
        return 401, _REFUSAL_HEADERS, _REFUSAL
    allowed = (
        (b"access-control-allow-origin", origin),
        (b"access-control-allow-methods", wanted_method),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
        (b"access-control-allow-credentials", b"true"),
        (b"access-control-max-age", b"600"),
        (b"vary", b"origin, access-control-request-method, access-control-request-headers"),
    )
    return 200, allowed, b""
