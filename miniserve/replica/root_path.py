"""Lets a FastAPI app that has a `root_path` of its own run under a route prefix.

Such an app overwrites the scope's `root_path`, which holds the route prefix. Starlette then does
not take the prefix off the path, and no route matches.
"""

from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send

from miniserve.replica.asgi import current_exchange


class JoinRootPaths:
    """ASGI middleware that puts the route prefix back into the scope's `root_path`."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = current_exchange.get()
        is_mounted = "app_root_path" in scope  # Starlette's Mount adds this key.
        if exchange is not None and not is_mounted:
            start = exchange.start
            _join(scope, start.root_path, start.route_prefix.rstrip("/"))
        await self.app(scope, receive, send)


def _join(scope: Scope, proxy_root: str, route_prefix: str) -> None:
    """Change the scope to what it would be if the app's root path were the proxy's.

    With the app's `/gateway` and the prefix `/shop`, `/shop/items` becomes `/gateway/shop/items`,
    whose root is `/gateway/shop`.
    """
    app_root = scope["root_path"].rstrip("/")
    server_root = proxy_root + route_prefix
    path = scope["path"]
    if not server_root or not _is_under(path, server_root):
        return
    if _is_under(server_root, app_root):
        scope["root_path"] = server_root
        return
    if _is_under(path, app_root):
        return  # The app's root path continues the route prefix, and the client has sent all of it.

    root = app_root.removesuffix(route_prefix) + route_prefix
    scope["root_path"] = root
    scope["path"] = root + path.removeprefix(server_root)
    scope["raw_path"] = quote(root).encode() + scope["raw_path"].removeprefix(server_root.encode())


def _is_under(path: str, root: str) -> bool:
    return path == root or path.startswith(root + "/")
