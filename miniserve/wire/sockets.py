"""TCP sockets: listening, and noticing that the machine at the other end has gone."""

import socket
import struct
import sys

LOST_AFTER_S = 20
"""A link's peer counts as lost once its kernel has acknowledged nothing for this long."""
LINK_KEEPALIVE = {"TCP_KEEPIDLE": 6, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 7}
"""Ends an idle link after LOST_AFTER_S."""

# From Linux's `struct tcp_info`: tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv.
_TCP_INFO = struct.Struct("2xBB52xI")
_MIN_UNANSWERED = 2
"""One packet may have been sent just now."""


def listen_on(host: str, port: int, backlog: int, *, reuse_port: bool = False) -> socket.socket:
    """Open a listening socket. The host "::" stands for every IPv6 and every IPv4 address."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"  # The same manifests run on clusters with and without IPv6.
    family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
    return socket.create_server(
        (host, port),
        family=family,
        backlog=backlog,
        reuse_port=reuse_port,
        dualstack_ipv6=host == "::",
    )


def enable_keepalive(sock: socket.socket, **tcp_options: int) -> None:
    """Turn on TCP keepalive, with those of the named options that this platform has.

    The peer's kernel answers the probes, so a peer whose event loop is busy does not count as lost.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in tcp_options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def is_peer_lost(sock: socket.socket) -> bool:
    """True if data waits to be sent, and the peer's kernel has long stopped acknowledging.

    Keepalive does not cover that case. TCP_USER_TIMEOUT does, but it also ends the connection of a
    process that is only too busy to read.
    """
    if sys.platform != "linux":
        return False
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, silent_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) >= _MIN_UNANSWERED and silent_ms > 1000 * LOST_AFTER_S)
