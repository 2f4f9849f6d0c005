"""Renders the status for people: a table for each application, then a table of the nodes."""

from collections import Counter
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from miniserve.cli.output.console import app_url
from miniserve.instance.client import Client, Json
from miniserve.instance.terminal import escape_controls
from miniserve.tools.table import align_columns

_APP_HEADINGS = [
    "DEPLOYMENT",
    "STATUS",
    "READY",
    "RUNNING",
    "QUEUED",
    "REQ/S",
    "ERR/S",
    "P50",
    "P99",
]
_NODE_HEADINGS = ["NODE", "STATUS", "REPLICAS", "RESERVED"]
# Any other status means that a change is in progress, and is yellow.
_COLOUR_BY_STATUS = {
    "RUNNING": "green",
    "HEALTHY": "green",
    "ALIVE": "green",
    "UNHEALTHY": "red",
    "DEPLOY_FAILED": "red",
    "UNREACHABLE": "red",
}
_INDENT = "  "
_MIN_WRAP_WIDTH = 20


@dataclass
class StatusPage:
    """The rendered lines. In a terminal, a long line wraps below its own indent."""

    lines: list[Text]

    def plain_text(self) -> str:
        """Return the lines without colour or wrapping, for a pipe or a file."""
        return "\n".join(line.plain.rstrip() for line in self.lines)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            indent = len(line.plain) - len(line.plain.lstrip())
            width = max(_MIN_WRAP_WIDTH, options.max_width - indent)
            for part in line[indent:].wrap(console, width):
                yield Text(" " * indent) + part


def render_status(client: Client, status: Json) -> StatusPage:
    lines: list[Text] = []
    for name, app in status["applications"].items():
        lines.append(_app_title(name, app, app_url(client, status, name)))
        lines += _notes(app["message"], _INDENT, "yellow")
        lines += _deployment_table(list(app["deployments"].values()))
        lines.append(Text())
    if not lines:
        lines += [Text("No applications. Add one with `miniserve deploy MODULE:APP`."), Text()]
    node_rows = [_node_row(name, node) for name, node in status["nodes"].items()]
    lines += _table(_NODE_HEADINGS, node_rows, text_columns=len(_NODE_HEADINGS))
    return StatusPage(lines)


def _app_title(name: str, app: Json, url: str | None) -> Text:
    parts = [
        _escaped(name, "bold"),
        _coloured_status(app["status"]),
        _escaped(f"version {app['version']}"),
        _escaped(url or "no route"),
    ]
    if app["watched_for_s"]:
        parts.append(Text(f"watched for {app['watched_for_s']:.0f} s more"))
    return Text("  ").join(parts)


def _deployment_table(deployments: list[Json]) -> list[Text]:
    """Return a row for each deployment, with an explanation below it."""
    cells = [_deployment_row(deployment) for deployment in deployments]
    heading, *rows = _table(_APP_HEADINGS, cells, text_columns=2)
    lines = [Text(_INDENT) + heading]
    for row, deployment in zip(rows, deployments, strict=True):
        lines.append(Text(_INDENT) + row)
        lines += _notes(_explanation(deployment), 2 * _INDENT, "dim")
    return lines


def _deployment_row(deployment: Json) -> list[Text]:
    recent = deployment["recent"]
    ready = [replica for replica in deployment["replicas"] if replica["state"] == "RUNNING"]
    queued = Text(f"{deployment['queued']:,}")
    if deployment["queued"]:
        queued.stylize("yellow")
    error_rate = Text(f"{recent['error_rps']:,.1f}")
    if recent["error_rps"]:
        error_rate.stylize("red")
    return [
        _escaped(deployment["name"], "bold"),
        _coloured_status(deployment["status"]),
        Text(f"{len(ready)}/{deployment['target_num_replicas']}"),
        Text(f"{deployment['running']:,}"),
        queued,
        Text(f"{recent['rps']:,.1f}"),
        error_rate,
        Text(_format_duration(recent["p50_s"])),
        Text(_format_duration(recent["p99_s"])),
    ]


def _explanation(deployment: Json) -> str:
    """Return lines that say which replicas there are, and why there are that many."""
    groups = Counter(
        f"{replica['state'].lower()} on {replica['version'] or 'old code'}"
        for replica in deployment["replicas"]
    )
    replicas = ", ".join(f"{count} {group}" for group, count in groups.items())
    lines = [f"replicas: {replicas or 'none'}", f"why: {deployment['why']}"]
    # A failure is left out here, since the application's message has its cause.
    if deployment["status"] in ("UPDATING", "UPSCALING", "DOWNSCALING"):
        lines.append(f"now: {deployment['message']}")
    elif deployment["scalings"]:
        lines.append(f"last change: {deployment['scalings'][-1]['message']}")
    return "\n".join(lines)


def _node_row(name: str, node: Json) -> list[Text]:
    reserved = [
        _format_reserved(resource, total - node["free"].get(resource, 0), total)
        for resource, total in node["resources"].items()
    ]
    return [
        _escaped(name),
        _coloured_status(node["status"]),
        Text(str(node["replicas"])),
        _escaped(", ".join(reserved)),
    ]


def _format_reserved(resource: str, reserved: float, total: float) -> str:
    unit = resource
    if resource == "memory":
        unit = "GiB memory"
        reserved /= 2**30
        total /= 2**30
    return f"{round(reserved, 2):g}/{round(total, 1):g} {unit}"


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:  # From here up, three digits of milliseconds would print as 1e+03.
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s"


def _table(headings: list[str], rows: list[list[Text]], text_columns: int) -> list[Text]:
    """The first `text_columns` columns align left, and the others right."""
    heading_row = [Text(heading, "dim") for heading in headings]
    return align_columns([heading_row, *rows], left_aligned=range(text_columns))


def _notes(text: str, indent: str, style: str) -> list[Text]:
    return [Text(indent + line, style) for line in escape_controls(text).splitlines()]


def _escaped(text: str, style: str = "") -> Text:
    return Text(escape_controls(text), style)


def _coloured_status(status: str) -> Text:
    return Text(status, _COLOUR_BY_STATUS.get(status, "yellow"))
