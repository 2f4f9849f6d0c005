"""The OpenAI endpoint. It lists the models itself, and passes other requests to their engines."""

import re
import reprlib
import time
from collections.abc import AsyncIterator
from typing import Any

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from miniserve import _context
from miniserve.api.ingress import ingress
from miniserve.engines.http import end_to_end, target_of
from miniserve.exceptions import BackPressureError, DeploymentUnavailableError
from miniserve.handle import DeploymentHandle
from miniserve.llm.bodies import Body
from miniserve.llm.errors import ApiError, reshape_engine_error

_MODELS_PATH = "/v1/models"
# No dot and no escape, so the engine cannot resolve a path to another one than is checked here.
_FORWARDED_PATH = re.compile(r"/v1(/[a-z0-9_-]+)+|/(de)?tokenize")
# Engines keep most admin routes outside /v1/. A route inside it is one if it has such a word, as
# vLLM's /v1/load_lora_adapter does.
_ADMIN_WORDS = frozenset(
    {"admin", "cache", "load", "lora", "metrics", "models", "props", "reset", "rpc", "shutdown"}
    | {"sleep", "slots", "unload", "wake", "weights", "profile"}
)
_UNFORWARDED_HEADERS = (b"accept-encoding", b"authorization", b"content-length", b"host", b"origin")


@ingress()
class OpenAiIngress:
    def __init__(
        self, models: dict[str, DeploymentHandle[Any]], required_names: dict[str, str | None]
    ) -> None:
        """Both are by model id. See `Launch.required_name`."""
        self._models = models
        self._required_names = required_names
        self._created = int(time.time())

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return CORSMiddleware(self._answer, ["*"], allow_methods=["*"], allow_headers=["*"])

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return
        path = scope["path"].removeprefix(scope["root_path"])
        try:
            if scope["method"] == "GET" and f"{path}/".startswith(f"{_MODELS_PATH}/"):
                await self._list_models(path)(scope, receive, send)
            else:
                _check_is_forwarded(scope["method"], path)
                await self._forward(Request(scope, receive), send)
        except ApiError as error:
            await error.as_response()(scope, receive, send)

    def _list_models(self, path: str) -> Response:
        def describe(model_id: str) -> dict[str, Any]:
            return {
                "id": model_id,
                "object": "model",
                "created": self._created,
                "owned_by": "miniserve",
            }

        model_id = path.removeprefix(_MODELS_PATH).removeprefix("/")
        if model_id:
            return JSONResponse(describe(self._find_model(model_id)))
        return JSONResponse({"object": "list", "data": list(map(describe, self._models))})

    def _find_model(self, model_id: str | None) -> str:
        if model_id is None and len(self._models) == 1:
            return next(iter(self._models))
        known = f"The models are: {', '.join(self._models)}."
        if model_id is None:
            raise ApiError(400, f"The request names no `model`. {known}", "missing_model")
        if model_id not in self._models:
            message = f"There is no model {reprlib.repr(model_id)}. {known}"
            raise ApiError(404, message, "model_not_found")
        return model_id

    async def _forward(self, request: Request, send: Send) -> None:
        body = Body(await request.body(), request.headers.get("content-type", ""))
        model_id = self._find_model(body.model)
        required_name = self._required_names[model_id]
        content = body.with_model(required_name) if required_name else body.content
        headers = [
            one for one in end_to_end(request.headers.raw) if one[0] not in _UNFORWARDED_HEADERS
        ]
        session_id = _context.request.get().session_id or body.conversation_key()
        handle = self._models[model_id].options(stream=True, session_id=session_id)
        pieces = handle.relay.remote("POST", target_of(request.scope), headers, content)

        status, response_headers = await _read_head(pieces, model_id)
        response_headers = [
            one for one in response_headers if not one[0].startswith(b"access-control-")
        ]
        if status >= 400:
            error = reshape_engine_error(status, b"".join([piece async for piece in pieces]))
            kept = {
                name.decode(): value.decode()
                for name, value in response_headers
                if name == b"retry-after"
            }
            await Response(error, status, kept, "application/json")(
                request.scope, request.receive, send
            )
            return
        await send({"type": "http.response.start", "status": status, "headers": response_headers})
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        await send({"type": "http.response.body"})


def _check_is_forwarded(method: str, path: str) -> None:
    if not _FORWARDED_PATH.fullmatch(path) or _ADMIN_WORDS.intersection(re.split("[/_-]", path)):
        raise ApiError(404, f"There is no route {reprlib.repr(path)}.", "unknown_route")
    if method != "POST":
        raise ApiError(405, f"{path} takes a POST.", "method_not_allowed", {"allow": "POST"})


async def _read_head(pieces: AsyncIterator[Any], model_id: str) -> Any:
    """The engine's status and headers."""
    try:
        return await anext(pieces)
    except BackPressureError as error:
        headers = {"retry-after": str(error.retry_after_s)}
        raise ApiError(error.status_code, str(error), "overloaded", headers) from None
    except DeploymentUnavailableError:  # Its text may quote the engine's output.
        message = f"The model {model_id} is unavailable. `miniserve status` says why."
        raise ApiError(503, message, "model_unavailable") from None
    except Exception:  # The model's replica has logged the cause, or has died.
        raise ApiError(502, f"The engine of {model_id} did not answer.", "engine_error") from None
