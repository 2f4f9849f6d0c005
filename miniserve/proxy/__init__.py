"""The proxy: it accepts HTTP and WebSocket clients and passes their requests to replicas.

The proxy runs no user code. Start reading at `request.py`.

These modules do not depend on the client's protocol:

    request.py              one request: its application, limits, flow control and outcome
    client_side.py          the interface through which a request answers its client
    request_options.py      the headers with which a client sets options for one request
    state.py                what all requests share: the router, the options and the prefixes
    prefixes.py             which application serves a path
    forwarded.py            the client's address, when another proxy is in front of this one
    access_log.py           one line for each request

These know the bytes on a client's socket:

    http1.py                one connection: parsing, pipelining and deadlines
    http1_request_head.py   the rules that a request's line and headers must meet
    http1_response.py       the client side of one request: framing and keep-alive
    http1_response_head.py  the status line and the handler's headers
    websocket.py            the WebSocket handshake and messages
    writer.py               coalesced writes to one socket
    closing.py              the end of a connection: probes, lingering and reset
    connection_set.py       the open connections, their limit and their shared timer
    connection_shares.py    which connection gives way at that limit

`main.py` is the process. To add a protocol, implement `ClientSide` and create a `Request` for
each call. `tests/proxy/test_request.py` does that with no socket.
"""
