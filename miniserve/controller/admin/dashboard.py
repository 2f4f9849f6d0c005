"""The dashboard's files. They need no token; the page gets its data from the admin API."""

from pathlib import Path

from starlette.responses import Response

from miniserve.controller.admin.routing import route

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
        return _file("dashboard.html", "text/html")

    @route("GET", "/dashboard.css", is_open=True)
    async def style(self) -> Response:
        """The dashboard's style sheet."""
        return _file("dashboard.css", "text/css")

    @route("GET", "/dashboard.js", is_open=True)
    async def script(self) -> Response:
        """The dashboard's script."""
        return _file("dashboard.js", "text/javascript")


def _file(name: str, kind: str) -> Response:
    return Response((Path(__file__).parent / "static" / name).read_bytes(), 200, _HEADERS, kind)
