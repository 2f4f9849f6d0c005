"""Which replica a session belongs to, by rendezvous hashing.

Each pair of a session and a replica has a pseudo-random weight, and the heaviest replica wins. So
all routers agree without sharing anything, and a replica that comes or goes moves only the sessions
that it wins or had won. Routers of two releases must agree too: do not change these functions.
"""

import hashlib

_MASK = 2**64 - 1
_ODD_MULTIPLIER = 0x9E3779B97F4A7C15


def key_of(text: str) -> int:
    """A 64-bit hash of a session's or a replica's id."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest)


def weight(session_key: int, replica_key: int) -> int:
    mixed = (session_key ^ replica_key) * _ODD_MULTIPLIER & _MASK
    return (mixed ^ mixed >> 32) * _ODD_MULTIPLIER & _MASK
