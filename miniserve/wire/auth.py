"""The handshake of a link. Each side proves that it holds the token, which is never sent.

Every step has a fixed size, so nothing that a stranger sends is ever decoded.
"""

import hmac
import os
import ssl
import struct
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property

from miniserve.exceptions import ConfigError, MiniserveError

# No HTTP request begins with a zero byte, so links and the admin API can share a port.
MAGIC = b"\x00miniserve"
PROTOCOL = 2
"""Raised only by a change that unknown fields and defaults cannot absorb."""

_GREETING = struct.Struct(f">{len(MAGIC)}sH16s")
_PROOF_SIZE = 32

Handshake = Generator[tuple[bytes, int], bytes, None]
"""Yields what to send and how many bytes to wait for, and is sent those bytes."""


class LinkRefusedError(MiniserveError):
    """The peer is there, but trying again will not help."""


@dataclass(frozen=True)
class Credentials:
    """The token, and the files that put TCP links under TLS."""

    token: str
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    def __repr__(self) -> str:
        return "Credentials(...)"

    @cached_property
    def server_tls(self) -> ssl.SSLContext | None:
        return server_context(self.tls_cert, self.tls_key) if self.tls_cert else None

    @cached_property
    def client_tls(self) -> ssl.SSLContext | None:
        if not (trusted := self.tls_ca or self.tls_cert):
            return None
        context = ssl.create_default_context(cafile=trusted)
        # Nodes have no stable names. The authority vouches for them, and the token does the rest.
        context.check_hostname = False
        return context


def server_context(
    cert: str, key: str | None, password: str | None = None, authorities: str | None = None
) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password or "")
        if authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        raise ConfigError(f"cannot load the certificate {cert} with {key}: {error}") from None
    return context


def as_client(token: str) -> Handshake:
    ours = _GREETING.pack(MAGIC, PROTOCOL, os.urandom(16))
    theirs = yield ours, _GREETING.size
    _check_greeting(theirs)
    proof = yield _proof(token, b"client", ours + theirs), _PROOF_SIZE
    if not hmac.compare_digest(proof, _proof(token, b"server", ours + theirs)):
        raise LinkRefusedError("the token is wrong: set MINISERVE_TOKEN to the head's token")


def as_server(token: str) -> Handshake:
    theirs = yield b"", _GREETING.size
    ours = _GREETING.pack(MAGIC, PROTOCOL, os.urandom(16))
    if theirs.startswith(MAGIC):
        yield ours, 0  # Even to another version, so that it can say what is wrong.
    _check_greeting(theirs)
    proof = yield b"", _PROOF_SIZE
    if not hmac.compare_digest(proof, _proof(token, b"client", theirs + ours)):
        yield bytes(_PROOF_SIZE), 0
        raise LinkRefusedError("the caller's token is wrong")
    yield _proof(token, b"server", theirs + ours), 0


def _check_greeting(greeting: bytes) -> None:
    magic, protocol, _ = _GREETING.unpack(greeting)
    if magic != MAGIC:
        raise LinkRefusedError("the other side is not a miniserve admin port")
    if protocol != PROTOCOL:
        raise LinkRefusedError(
            f"the other side speaks protocol version {protocol} and this one {PROTOCOL}: "
            "install the same miniserve release on both"
        )


def _proof(token: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token.encode(), role + transcript, "sha256")
