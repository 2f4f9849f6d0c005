"""ASGI programs that note what they see. `app` is for miniserve, and `asgi` for uvicorn.

A request names its notes in the query, as `?name`. `GET /notes?name` returns them.
"""

import asyncio
import collections
import contextlib
import json
import os
import tempfile
from typing import Annotated

from fastapi import BackgroundTasks, Depends, FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import ClientDisconnect

import miniserve as serve

NOTES = collections.defaultdict(list)
GATES = collections.defaultdict(asyncio.Event)
TASKS = []
LARGE_BYTES = 50_000_000

START = {"type": "http.response.start", "status": 200}
ACCEPT = {"type": "websocket.accept"}
CLOSE = {"type": "websocket.close"}
TEXT = {"type": "websocket.send", "text": "hi"}
DENY = {"type": "websocket.http.response.start", "status": 401, "headers": [(b"x-why", b"no")]}


def body(data=b"", more=False, prefix=""):
    return {"type": f"{prefix}http.response.body", "body": data, "more_body": more}


def name_of(scope):
    return scope["query_string"].decode()


class Call:
    """One call of a raw ASGI program."""

    def __init__(self, scope, receive, send):
        self.scope = scope
        self.receive = receive
        self.send = send
        self.note = NOTES[name_of(scope)].append

    async def hear(self):
        message = await self.receive()
        self.note([message["type"], message.get("code"), message.get("reason") or None])

    async def attempt(self, *messages):
        for message in messages:
            try:
                await self.send(message)
            except OSError:
                self.note("OSError")
            except RuntimeError:
                self.note("RuntimeError")
            else:
                self.note("sent")


class Raw(Call):
    """Each method is a program, and the last part of the path chooses one."""

    async def describe(self):
        seen = dict(self.scope, state=dict(self.scope["state"]))
        self.scope["state"]["leaked"] = True
        seen["asgi"] = seen["asgi"]["version"]
        seen["client"] = [seen["client"][0], type(seen["client"]).__name__]
        seen["server"] = [seen["server"][0], type(seen["server"]).__name__]
        seen["headers"] = [pair for pair in seen["headers"] if pair[0].lower().startswith(b"x-own")]
        seen["headers"] = [(name.lower(), value) for name, value in seen["headers"]]
        self.note({key: repr(value) for key, value in seen.items()})
        if self.scope["type"] == "http":
            await self.attempt(START, body())
        else:
            await self.attempt(ACCEPT | {"subprotocol": "b", "headers": [(b"x-why", b"ok")]}, CLOSE)

    async def receive_after_response(self):
        await self.attempt(START, body(b"done"))
        await self.hear()
        await self.hear()

    async def wait_during_response(self):
        await self.hear()
        waiters = [asyncio.create_task(self.hear()) for _ in range(2)]
        await asyncio.sleep(0.01)
        self.note("waiting")
        await self.send(START)
        await self.send(body(b"done"))
        await waiters[0]
        waiters[1].cancel()  # uvicorn wakes both, but when the second runs is not defined.

    async def body_first(self):
        await self.attempt(body(b"early"), START, body(b"ok"))

    async def start_twice(self):
        await self.attempt(START, START, body(b"ok"))

    async def body_after_end(self):
        await self.attempt(START, body(b"ok"), body(b"late"), START)

    async def wrong_types(self):
        await self.attempt({"type": "nonsense"}, ACCEPT, TEXT, CLOSE, START, body(b"ok"))

    async def no_response(self):
        self.note("returned")

    async def unfinished(self):
        await self.attempt(START, body(b"part", more=True))

    async def raises_early(self):
        self.note("raising")
        raise ValueError

    async def raises_late(self):
        await self.attempt(START, body(b"part", more=True))
        raise ValueError

    async def raises_after_end(self):
        await self.attempt(START, body(b"ok"))
        raise ValueError

    async def left_before_response(self):
        await self.hear()
        self.note("ready")
        await self.hear()
        await self.hear()
        await self.attempt(START, body(b"a", more=True), body())

    async def left_in_stream(self):
        await self.hear()
        await self.attempt(START, body(b"a", more=True))
        self.note("ready")
        await self.hear()
        await self.attempt(body(b"b", more=True), body())

    async def left_in_upload(self):
        await self.hear()
        self.note("ready")
        while (await self.receive())["type"] == "http.request":
            pass
        await self.hear()

    async def socket_misuse(self):
        await self.hear()
        await self.attempt(TEXT, {"type": "nonsense"}, ACCEPT, ACCEPT, DENY, START, TEXT, CLOSE)

    async def socket_refused(self):
        await self.hear()
        await self.attempt(CLOSE)
        await self.hear()

    async def socket_denied(self):
        await self.hear()
        parts = body(b"who", True, "websocket."), body(b"?", False, "websocket.")
        await self.attempt(DENY, *parts)
        await self.hear()

    async def socket_ignored(self):
        await self.hear()

    async def socket_closed_by_app(self):
        await self.hear()
        await self.attempt(ACCEPT, TEXT, {"type": "websocket.send", "bytes": b"\xff", "text": None})
        await self.attempt(CLOSE | {"code": 4001, "reason": "é"})
        await self.hear()

    async def socket_closed_by_client(self):
        await self.hear()
        await self.attempt(ACCEPT)
        await self.hear()
        await self.hear()
        await self.attempt(TEXT)

    async def socket_left_in_handshake(self):
        await self.hear()
        self.note("ready")
        await self.hear()
        await self.attempt(ACCEPT)


def notes_of(request: Request):
    return NOTES[name_of(request.scope)].append


Note = Annotated[object, Depends(notes_of)]


def later(request):
    """A background task that lasts until the test lets it end."""

    async def task():
        notes_of(request)("background began")
        await GATES[name_of(request.scope)].wait()
        notes_of(request)("background ended")

    return BackgroundTask(task)


api = FastAPI()
sockets = []


async def wait_for_disconnect(request):
    while (await request.receive())["type"] != "http.disconnect":
        pass


@api.get("/race")
async def race(request: Request, note: Note):
    """How vLLM's server stops a job whose client has left."""

    async def job():
        try:
            note("ready")
            await asyncio.sleep(600)
        finally:
            note("job stopped")

    tasks = [asyncio.create_task(wait_for_disconnect(request)), asyncio.create_task(job())]
    TASKS.extend(tasks)
    _, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()


@api.post("/upload")
async def upload(request: Request, note: Note):
    try:
        async for _ in request.stream():
            if not NOTES[name_of(request.scope)]:
                note("ready")
    except ClientDisconnect:
        note("ClientDisconnect")


@api.get("/answers_late")
async def answers_late(request: Request, note: Note):
    await request.body()
    note("ready")
    await wait_for_disconnect(request)
    note(await request.is_disconnected())


@api.get("/poll")
async def poll(request: Request, note: Note):
    await request.body()
    note(await request.is_disconnected())
    note("ready")
    while not await request.is_disconnected():
        await asyncio.sleep(0.01)
    note("disconnected")
    return JSONResponse("nobody reads this", background=later(request))


@api.get("/whole")
async def whole(request: Request, note: Note):
    note("ready")
    return JSONResponse("ok", background=later(request))


@api.get("/large")
async def large(request: Request, note: Note):
    note("ready")
    return Response(bytes(LARGE_BYTES), background=later(request))


@api.get("/file")
async def file(request: Request, tasks: BackgroundTasks, note: Note):
    descriptor, path = tempfile.mkstemp(dir=os.getcwd())
    os.truncate(descriptor, LARGE_BYTES)
    os.close(descriptor)
    tasks.add_task(os.remove, path)
    tasks.add_task(later(request))
    note("ready")
    return FileResponse(path)


@api.get("/quiet")
async def quiet(request: Request, note: Note):
    async def chunks():
        try:
            yield "one"
            note("ready")
            await asyncio.sleep(600)
        finally:
            note("stream closed")

    return StreamingResponse(chunks(), background=later(request))


@api.get("/flood")
def flood(request: Request, note: Note):
    note("ready")
    return StreamingResponse(iter(lambda: b"more", None), background=later(request))


@api.websocket("/room")
async def room(socket: WebSocket):
    await socket.accept()
    sockets.append(socket)
    NOTES[name_of(socket.scope)].append("ready")
    if name_of(socket.scope).startswith("listening"):
        with contextlib.suppress(WebSocketDisconnect):
            await socket.receive_text()
    elif name_of(socket.scope).startswith("deaf"):
        await GATES[name_of(socket.scope)].wait()


@api.get("/broadcast")
async def broadcast():
    socket = sockets.pop()
    try:
        while True:
            await socket.send_bytes(bytes(100_000))
            await asyncio.sleep(0)
    except WebSocketDisconnect as error:
        return error.code


wrapped = BaseHTTPMiddleware(api, lambda request, call_next: call_next(request))


async def asgi(scope, receive, send):
    if scope["type"] == "lifespan":
        await receive()
        NOTES["lifespan"].append([sorted(scope), scope["asgi"]])
        scope["state"]["pool"] = "open"
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})
        return
    kind, _, rest = scope["path"].removeprefix(scope["root_path"] + "/").partition("/")
    if kind == "raw":
        await getattr(Raw(scope, receive, send), rest.rpartition("/")[2])()
    elif kind in ("api", "wrapped"):
        inner = api if kind == "api" else wrapped
        await inner(scope | {"root_path": f"{scope['root_path']}/{kind}"}, receive, send)
    else:
        if kind == "open":
            GATES[name_of(scope)].set()
        await Response(json.dumps(NOTES[name_of(scope)]))(scope, receive, send)


app = serve.deployment(serve.ingress(asgi)(), max_ongoing_requests=100).bind()
