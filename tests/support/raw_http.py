"""HTTP as bytes on a socket, for tests of what a client library would hide or refuse to send."""

import contextlib
import http.client
import socket
import ssl

import psutil

from tests.support.harness import Reply

# An ASGI app with a path for each way of answering. Uvicorn can serve it too.
APP = """
import hashlib, json

async def asgi(scope, receive, send):
    if scope["type"] == "websocket":
        return await converse(scope, receive, send)
    if scope["type"] != "http":
        return
    name, query = scope["path"].rpartition("/")[2], scope["query_string"].decode("latin-1")

    async def start(status=200, *headers):
        await send({"type": "http.response.start", "status": status, "headers": headers})

    async def body(data=b"", more=False):
        await send({"type": "http.response.body", "body": data, "more_body": more})

    async def whole(data, status=200, *headers):
        await start(status, (b"content-length", b"%d" % len(data)), *headers)
        await body(data)

    if name == "early":
        return await whole(b"no", 403)
    if name == "duplex":
        await start()
        while (message := await receive())["more_body"]:
            await body(message["body"], True)
        return await body(message["body"])
    digest, size, more = hashlib.md5(), 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            return
        digest.update(message["body"])
        size, more = size + len(message["body"]), message["more_body"]

    if name == "chunks":
        await start()
        for number in range(int(query or 3)):
            await body(b"%d," % number, True)
        await body()
    elif name in ("204", "304"):
        await start(int(name))
        await body(query.encode())
    elif name == "header":
        await whole(b"set", 200, tuple(bytes.fromhex(part) for part in query.split("=")))
    elif name == "status":
        await whole(b"", int(query))
    elif name == "big":
        await whole(bytes(int(query)))
    elif name in ("short", "long", "broken"):
        await start(200, *[(b"content-length", b"5")] * (name != "broken"))
        await body(b"abc", True)
        await gate(query)
        if name == "broken":
            raise RuntimeError("broken")
        await body(b"defg" * (name == "long"))
    elif name in ("held", "quiet"):
        try:
            record(query, "began")
            if name == "quiet":
                await start()
                await body(b"first,", True)
            await gate(query)
            await (body(b"last") if name == "quiet" else whole(b"last"))
            record(query, "ended")
        except asyncio.CancelledError:
            record(query, "cancelled")
            raise
    elif name in ("after204", "after200"):
        # As behind Starlette's BaseHTTPMiddleware, the body's end comes some turns later.
        await start(int(name[-3:]), *[(b"content-length", b"2")] * (name == "after200"))
        await asyncio.sleep(0.01)
        await body(b"ok" * (name == "after200"), True)
        await asyncio.sleep(0.05)
        await body()
        await gate(query)
        record(query, "background")
    elif name == "raise":
        raise ValueError(scope["path"] + query)
    else:
        seen = {key: scope[key] for key in ("method", "path", "http_version", "scheme", "client")}
        headers = [[text.decode("latin-1") for text in pair] for pair in scope["headers"]]
        seen |= {"query": query, "headers": headers, "size": size, "md5": digest.hexdigest()}
        await whole(json.dumps(seen).encode())

async def converse(scope, receive, send):
    name, query = scope["path"].rpartition("/")[2], scope["query_string"].decode()
    await receive()
    if name == "refuse":
        return await send({"type": "websocket.close"})
    if name == "deny":
        await send({"type": "websocket.http.response.start", "status": 401, "headers": []})
        return await send({"type": "websocket.http.response.body", "body": b"who?"})
    headers = [(b"x-note", b"a\\r\\nx-split: 1" if name == "split" else scope["scheme"].encode())]
    chosen = (scope["subprotocols"] or [None])[-1]
    await send({"type": "websocket.accept", "subprotocol": chosen, "headers": headers})
    if name == "flood":
        for number in range(1000):
            await send({"type": "websocket.send", "bytes": b"%04d" % number * 25_000})
            record(query, number)
    if name == "deaf":
        await gate(query)
    count = 0
    while (message := await receive())["type"] == "websocket.receive":
        count += 1
        if (text := message.get("text")) == "raise":
            raise RuntimeError("asked to")
        if text == "return":
            return
        if text and text.startswith("close "):
            _, code, reason = text.split()
            return await send({"type": "websocket.close", "code": int(code), "reason": reason})
        if name != "deaf":
            await send(message | {"type": "websocket.send"})
    record(query, f"{count} {message['code']} {message.get('reason', '')}".strip())

@serve.deployment(max_ongoing_requests=100)
@serve.ingress(asgi)
class Edge:
    pass

app = Edge.bind()
"""


def head(target="/", *headers, method="GET", version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", "Host: test", *headers, "", ""]
    return "\r\n".join(lines).encode("latin-1")


def post(target="/", body=b"", *headers):
    return head(target, f"Content-Length: {len(body)}", *headers, method="POST") + body


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Wire:
    """One connection. Responses are read by the standard library, which shares no code with us."""

    def __init__(self, port, data=b"", host="127.0.0.1", tls=None):
        self.sock = socket.create_connection((host, port), timeout=30)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.sock = tls.wrap_socket(self.sock, server_hostname="localhost")
        self.file = self.sock.makefile("rb")
        self.send(data)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.file.close()
        self.sock.close()

    def send(self, data):
        self.sock.sendall(data)

    def half_close(self):
        self.sock.shutdown(socket.SHUT_WR)

    def begin(self, method="GET"):
        response = http.client.HTTPResponse(_Kept(self.file), method=method)
        response.begin()
        return response

    def reply(self, method="GET"):
        response = self.begin(method)
        return Reply(response.status, response.headers, response.read())

    def ask(self, data, method="GET"):
        self.send(data)
        return self.reply(method)

    def rest(self):
        """Everything until the server closes."""
        return self.file.read()

    def is_refused(self):
        """The server ends the connection, in whatever way, and has sent nothing."""
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            return self.rest() == b""
        return True


class _Kept:
    """HTTPResponse closes its file, which would lose a pipelined response that is buffered."""

    def __init__(self, file):
        self._file = file

    def makefile(self, mode):
        return self

    def close(self):
        pass

    flush = close

    def __getattr__(self, name):
        return getattr(self._file, name)


def ask(port, data, **how):
    with Wire(port, data, **how) as wire:
        return wire.reply()


def proxy_of(instance):
    return psutil.Process(instance.status()["proxies"]["head"]["pid"])
