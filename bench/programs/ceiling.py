"""The machine's limit: `python ceiling.py PORT` parses nothing, and writes a fixed response."""

import asyncio
import sys

import uvloop

RESPONSE = b'HTTP/1.1 200 OK\r\ncontent-length: 7\r\n\r\n{"y":1}'


class Fixed(asyncio.Protocol):
    def connection_made(self, transport):
        self._write = transport.write

    def data_received(self, data):
        if data.endswith(b"}"):  # The end of the request's body.
            self._write(RESPONSE)


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Fixed, "127.0.0.1", port)
    await server.serve_forever()


uvloop.run(serve(int(sys.argv[1])))
