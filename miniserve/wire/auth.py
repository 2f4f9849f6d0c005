"""The handshake of a link. Each side proves that it holds the token, which is never sent.

    client to server    greeting: MAGIC, PROTOCOL and a random nonce
    server to client    greeting
    client to server    proof: an HMAC of "client" and both greetings, keyed with the token
    server to client    proof: the same with "server"

Every step has a fixed size, so nothing from an unauthenticated peer reaches a decoder. The two
sides are generators that do no I/O, and `Link` drives them.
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
"""The protocol version. Increase it only for a change that new optional fields cannot express."""

_NONCE_BYTES = 16
_GREETING = struct.Struct(f">{len(MAGIC)}sH{_NONCE_BYTES}s")
_PROOF_BYTES = 32  # The size of a SHA-256 digest.

Handshake = Generator[tuple[bytes, int], bytes, None]
"""Yields the bytes to write and the number of bytes to read next, and is sent what was read."""


class LinkRefusedError(MiniserveError):
    """The handshake failed for a reason that a retry will not fix, such as a wrong token."""


@dataclass(frozen=True)
class Credentials:
    """The token, and the paths of the files that put TCP links under TLS."""

    token: str
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    def __repr__(self) -> str:
        return "Credentials(...)"  # Keeps the token out of logs.

    @cached_property
    def server_tls(self) -> ssl.SSLContext | None:
        """The context for accepting links, or None if TLS is off."""
        if not self.tls_cert:
            return None
        return server_context(self.tls_cert, self.tls_key)

    @cached_property
    def client_tls(self) -> ssl.SSLContext | None:
        """The context for opening links, or None if TLS is off."""
        trusted_file = self.tls_ca or self.tls_cert
        if not trusted_file:
            return None
        return client_context(trusted_file)


def client_context(authority_file: str) -> ssl.SSLContext:
    """A context that trusts only the cluster's authority. Raises OSError if it is unreadable."""
    context = ssl.create_default_context(cafile=authority_file)
    # Nodes have no stable host names. The certificate's issuer and the token identify them.
    context.check_hostname = False
    # From Python 3.13 the default is strict. It refuses an authority that has no key usage
    # extension, which is what a plain `openssl req -x509` makes.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def server_context(
    cert: str, key: str | None, password: str | None = None, authorities: str | None = None
) -> ssl.SSLContext:
    """Load a server's TLS files. Raises ConfigError if one cannot be read."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # With no password at all, OpenSSL would prompt for one on the terminal.
        context.load_cert_chain(cert, key, password or "")
        if authorities:
            context.load_verify_locations(authorities)
    except OSError as error:
        raise ConfigError(f"cannot load the certificate {cert} with {key}: {error}") from None
    return context


def as_client(token: str) -> Handshake:
    """The handshake of the side that connects."""
    client_greeting = _new_greeting()
    server_greeting = yield client_greeting, _GREETING.size
    _check_greeting(server_greeting)

    greetings = client_greeting + server_greeting
    server_proof = yield _proof(token, b"client", greetings), _PROOF_BYTES
    if not hmac.compare_digest(server_proof, _proof(token, b"server", greetings)):
        raise LinkRefusedError("the token is wrong: set MINISERVE_TOKEN to the head's token")


def as_server(token: str) -> Handshake:
    """The handshake of the side that accepts."""
    client_greeting = yield b"", _GREETING.size
    server_greeting = _new_greeting()
    if client_greeting.startswith(MAGIC):
        # A client with another protocol version also gets an answer, so that it can report both.
        yield server_greeting, 0
    _check_greeting(client_greeting)

    greetings = client_greeting + server_greeting
    client_proof = yield b"", _PROOF_BYTES
    if not hmac.compare_digest(client_proof, _proof(token, b"client", greetings)):
        # An invalid proof tells the client that the token is wrong, and reveals nothing about it.
        yield bytes(_PROOF_BYTES), 0
        raise LinkRefusedError("the caller's token is wrong")
    yield _proof(token, b"server", greetings), 0


def _new_greeting() -> bytes:
    return _GREETING.pack(MAGIC, PROTOCOL, os.urandom(_NONCE_BYTES))


def _check_greeting(greeting: bytes) -> None:
    magic, protocol, _ = _GREETING.unpack(greeting)
    if magic != MAGIC:
        raise LinkRefusedError("the other side is not a miniserve admin port")
    if protocol != PROTOCOL:
        raise LinkRefusedError(
            f"the other side speaks protocol version {protocol} and this one {PROTOCOL}: "
            "install the same miniserve release on both"
        )


def _proof(token: str, role: bytes, greetings: bytes) -> bytes:
    return hmac.digest(token.encode(), role + greetings, "sha256")
