"""The client's real address and scheme, read from the X-Forwarded-* headers of a trusted proxy."""

from functools import lru_cache
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address

Networks = tuple[IPv4Network | IPv6Network, ...]
Origin = tuple[str, tuple[str, int] | None, tuple[str, int] | None]
"""The scheme, the client's host and port, and the server's. A plain tuple, as frames carry it."""

_HTTP_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
# Longer than any IP address. It bounds the text that a client can put in the cache below.
_MAX_HOST_CHARS = 64
_UNKNOWN_PORT = 0


def is_from_trusted_proxy(origin: Origin, trusted: Networks) -> bool:
    """Whether the other end of the connection is in a trusted network."""
    _, client, _ = origin
    return bool(client and _is_trusted(client[0], trusted))


def apply_forwarded_headers(
    origin: Origin, headers: list[tuple[bytes, bytes]], trusted: Networks
) -> Origin:
    """Return the forwarded origin of a connection that comes from a trusted proxy."""
    scheme, client, server = origin
    schemes = _list_items(headers, b"x-forwarded-proto")
    if schemes:
        scheme = _HTTP_SCHEMES.get(schemes[-1], scheme)

    # Each proxy appends the address of its own client. So the list is reliable only from its end
    # back to the first host that is not a trusted proxy.
    for hop in reversed(_list_items(headers, b"x-forwarded-for")):
        host = _without_port(hop)[:_MAX_HOST_CHARS]
        is_trusted = _is_trusted(host, trusted)
        if is_trusted is None:
            break
        client = (host, _UNKNOWN_PORT)
        if not is_trusted:
            break
    return scheme, client, server


def _list_items(headers: list[tuple[bytes, bytes]], header_name: bytes) -> list[str]:
    """The items, in lower case, of a comma-separated header that may appear several times."""
    values = [value for name, value in headers if name == header_name]
    text = b",".join(values).decode("latin-1").lower()
    return text.replace(",", " ").split()


def _without_port(hop: str) -> str:
    """Remove the port that some proxies add, as in `192.0.2.1:80` or `[2001:db8::1]:80`."""
    if hop.startswith("["):
        return hop[1:].partition("]")[0]
    if hop.count(":") == 1:
        return hop.partition(":")[0]
    return hop


@lru_cache(maxsize=1024)
def _is_trusted(host: str, trusted: Networks) -> bool | None:
    """Whether `host` is in a trusted network, or None if `host` is not an IP address."""
    try:
        address = ip_address(host)
    except ValueError:
        return None
    if isinstance(address, IPv6Address) and address.ipv4_mapped:
        address = address.ipv4_mapped
    return any(address in network for network in trusted)
