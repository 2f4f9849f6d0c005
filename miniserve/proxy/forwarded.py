"""Who the client is, when the connection comes from another proxy."""

from functools import lru_cache
from ipaddress import IPv4Network, IPv6Network, ip_address

Networks = tuple[IPv4Network | IPv6Network, ...]
Peer = tuple[str, tuple[str, int] | None, tuple[str, int] | None]
"""The scheme, the client's address and the server's."""


def follow(peer: Peer, headers: list[tuple[bytes, bytes]], trusted: Networks) -> Peer:
    scheme, client, server = peer
    if not client or not _is_trusted(client[0], trusted):
        return peer
    schemes = _items(headers, b"x-forwarded-proto")
    if schemes and schemes[-1] in ("http", "https", "ws", "wss"):
        scheme = schemes[-1].replace("ws", "http")
    # Each proxy appends whom it heard from, so only the end of the list can be believed.
    for hop in reversed(_items(headers, b"x-forwarded-for")):
        if hop.startswith("[") or hop.count(":") == 1:  # Some proxies add the port.
            hop = hop[1:].partition("]")[0] if hop[0] == "[" else hop.partition(":")[0]
        if (is_trusted := _is_trusted(hop[:64], trusted)) is not None:
            client = hop[:64], 0
        if not is_trusted:
            break
    return scheme, client, server


def _items(headers: list[tuple[bytes, bytes]], wanted: bytes) -> list[str]:
    text = b",".join([value for name, value in headers if name == wanted])
    return text.decode("latin-1").lower().replace(",", " ").split()


@lru_cache(maxsize=1024)
def _is_trusted(host: str, trusted: Networks) -> bool | None:
    """None if it is not an address at all."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    address = getattr(address, "ipv4_mapped", None) or address
    return any(address in network for network in trusted)
