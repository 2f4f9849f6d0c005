"""Serves the dashboard's static files. They need no token: the page's data comes from the API."""

import os
from pathlib import Path

from starlette.responses import Response

from miniserve.controller.admin.routing import route
from miniserve.controller.core import UnknownNameError

_STATIC_FOLDER = Path(__file__).parent / "static"
# The page shows text from users and clients and holds the token, so it may load only its own files.
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class DashboardRoutes:
    @route("GET", "/", is_open=True)
    async def page(self) -> Response:
        """The dashboard."""
        return _static_file("dashboard.html", "text/html")

    @route("GET", "/dashboard.css", is_open=True)
    async def style(self) -> Response:
        """The dashboard's style sheet."""
        return _static_file("dashboard.css", "text/css")

    @route("GET", "/dashboard.js", is_open=True)
    async def script(self) -> Response:
        """The dashboard's script."""
        return _static_file("dashboard.js", "text/javascript")

    @route("GET", "/dashboard/{module}", is_open=True)
    async def module(self, module: str) -> Response:
        """A module that the dashboard's script imports."""
        if module not in os.listdir(_STATIC_FOLDER / "dashboard"):
            raise UnknownNameError("the dashboard has no such file.")
        return _static_file(f"dashboard/{module}", "text/javascript")


def _static_file(name: str, media_type: str) -> Response:
    content = (_STATIC_FOLDER / name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=media_type)
