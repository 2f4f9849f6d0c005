"""A program that serves HTTP, and says what it was sent. Its arguments: a port, and a name."""

import asyncio
import os
import sys
from pathlib import Path

from aiohttp import WSMsgType, web

PORT, NAME = sys.argv[1:3]


def record(name, value=""):
    with open(f"{name}.record", "a") as file:
        file.write(f"{value}\n")


async def stream(request):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    try:
        await response.write(b'data: {"choices": [{"delta": {"content": "first"}}]}\n\n')
        while not Path(f"{request.query['until']}.gate").exists():
            await asyncio.sleep(0.01)
        await response.write(b"data: [DONE]\n\n")
    except asyncio.CancelledError:
        record("closed", request.query["until"])
        raise
    return response


async def flood(request):
    response = web.StreamResponse()
    await response.prepare(request)
    for number in range(1, 1001):
        await response.write(bytes(2**20))
        record("flooded", number)
    return response


async def echo(request):
    socket = web.WebSocketResponse(protocols=["chat"], max_msg_size=0)
    await socket.prepare(request)
    async for message in socket:
        if message.data == "bye":
            await socket.close(code=4001, message=b"asked to")
        elif message.type == WSMsgType.TEXT:
            await socket.send_str(message.data)
        else:
            await socket.send_bytes(message.data)
    record("socket", socket.close_code)
    return socket


async def answer(request):
    if request.path == "/health":
        return web.Response(status=503 if Path("sick.gate").exists() else 200)
    record("seen", request.path)
    special = {"/flood": flood, "/socket": echo}.get(request.path)
    if special or "until" in request.query:
        return await (special or stream)(request)
    if "status" in request.query:
        return web.json_response({"detail": "too long"}, status=int(request.query["status"]))
    await asyncio.sleep(float(request.query.get("sleep", 0)))
    body = await request.content.read()
    seen = {"name": NAME, "pid": os.getpid(), "target": request.raw_path, "size": len(body)}
    seen |= {"method": request.method, "body": body[:2000].decode("latin-1")}
    seen["headers"] = {name.lower(): value for name, value in request.headers.items()}
    return web.json_response(seen, headers=[("set-cookie", "a=1"), ("set-cookie", "b=2")])


async def on_shutdown(app):
    record("terminated", NAME)


app = web.Application()
app.router.add_route("*", "/{path:.*}", answer)
app.on_shutdown.append(on_shutdown)
record("started", NAME)
print(f"{NAME} has loaded its weights", file=sys.stderr)
web.run_app(app, host="127.0.0.1", port=int(PORT), print=None, handler_cancellation=True)
