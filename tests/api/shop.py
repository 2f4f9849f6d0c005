"""One FastAPI app with everything in it, for `miniserve`, for uvicorn, and as a script."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterable
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import (
    APIRouter,
    BackgroundTasks,
    Cookie,
    Depends,
    FastAPI,
    Form,
    Header,
    HTTPException,
    Query,
    Request,
    Response,
    UploadFile,
    WebSocket,
    WebSocketDisconnect,
)
from fastapi.middleware.cors import CORSMiddleware
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import FileResponse, JSONResponse, RedirectResponse, StreamingResponse
from pydantic import BaseModel, Field

import miniserve as serve


class Item(BaseModel):
    name: str
    price: float = Field(gt=0)


class Label(BaseModel):
    name: str


class SoldOut(Exception):
    pass


@asynccontextmanager
async def lifespan(app):
    app.state.log = ["started"]
    yield {"till": 7}


def session(x_user: Annotated[str, Header()] = "guest"):
    if x_user == "thief":
        raise HTTPException(403, "Not you.", {"x-reason": "known"})
    yield x_user


def build(bind):
    """`bind` turns the class's methods into endpoints: for miniserve they stay as they are."""
    api, admin, annex = FastAPI(lifespan=lifespan), APIRouter(prefix="/admin"), FastAPI()
    api.add_middleware(GZipMiddleware, minimum_size=100_000)
    api.add_middleware(CORSMiddleware, allow_origins=["http://shop.test"], allow_methods=["*"])

    def on(declare):
        return lambda method: (declare(bind(method)), method)[1]

    @api.middleware("http")
    async def stamp(request: Request, call_next):
        response = await call_next(request)
        response.headers["x-stamp"] = request.url.path
        return response

    @api.exception_handler(SoldOut)
    async def sold_out(request, error):
        return JSONResponse({"sold": "out"}, 410)

    @api.get("/where/{rest:path}")
    def where(request: Request, rest: str, tag: Annotated[list[str], Query()] = ()):
        scope = request.scope
        docs = request.url_for("swagger_ui_html").path
        return rest, tag, scope["path"], scope["root_path"], docs, request.state.till

    class Counter:
        @on(api.get("/owner"))
        def owner(self, user: Annotated[str, Depends(session)]):
            return {"owner": self.name, "user": user}

    class Shop(Counter):
        def __init__(self, name):
            self.name = name

        @on(api.post("/items/{number}", response_model=Label, status_code=201))
        async def add(self, number: int, item: Item, response: Response):
            response.set_cookie("last", str(number))
            response.set_cookie("shop", self.name)
            return item

        @on(api.api_route("/status/{code}", methods=["GET", "HEAD"], include_in_schema=False))
        def status(self, code: int, last: Annotated[str, Cookie()] = ""):
            if code in (410, 500):
                raise SoldOut if code == 410 else ZeroDivisionError
            if code == 307:
                return RedirectResponse("owner")
            return Response(last if code == 200 else None, code)

        @on(api.post("/upload"))
        async def upload(self, file: UploadFile, note: Annotated[str, Form()]):
            return note, file.filename, hashlib.sha256(await file.read()).hexdigest()

        @on(api.put("/stream"))
        async def swallow(self, request: Request):
            digest = hashlib.sha256()
            async for chunk in request.stream():
                digest.update(chunk)
            return digest.hexdigest()

        @on(api.get("/events"))
        def events(self):
            lines = (f"data: {self.name} {i}\n\n" for i in range(3))
            return StreamingResponse(lines, media_type="text/event-stream")

        @on(api.get("/labels"))
        async def labels(self) -> AsyncIterable[Label]:
            for price in (1, 2):
                yield Item(name=self.name, price=price)

        @on(api.get("/large"))
        def large(self):
            return Response(bytes(range(256)) * 20_000)

        @on(api.get("/file"))
        def file(self):
            return FileResponse(asyncio.__file__)

        @on(api.post("/later"))
        def later(self, tasks: BackgroundTasks):
            tasks.add_task(api.state.log.append, self.name)

        @on(admin.get("/log"))
        def log(self):
            return self.name, api.state.log

        @on(annex.get("/name"))
        def annexed(self):
            return self.name

        @on(admin.websocket("/chat/{room}"))
        async def chat(self, socket: WebSocket, room: str):
            if room == "closed":
                return await socket.close()
            await socket.accept(socket.scope["subprotocols"][-1])
            try:
                await socket.send_text(f"{self.name} {room} {await socket.receive_text()}")
                await socket.send_bytes((await socket.receive_bytes())[::-1])
                await socket.close(4001, "Closing time.")
            except WebSocketDisconnect as left:
                api.state.log.append(left.code)

    api.include_router(admin, tags=["admin"])
    api.mount("/annex", annex)
    return api, Shop


def app():
    api, shop = build(lambda method: method)
    return serve.deployment(serve.ingress(api)(shop)).bind("corner")


def plain():
    """The same under /shop without miniserve, whose routes get `self` in Python's own way."""

    class Owner:
        name = "corner"

    inner, _ = build(lambda method: method.__get__(Owner))

    async def mounted(scope, receive, send):
        await inner(scope | {"root_path": "/shop"}, receive, send)

    return mounted


if __name__ == "__main__":
    serve.run(app(), name="shop", route_prefix="/shop")
