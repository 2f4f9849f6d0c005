"""The status as a table for people."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from miniserve.cli.output.progress import app_url
from miniserve.instance.client import Client, Json
from miniserve.instance.terminal import escape_controls
from miniserve.tools.table import align_columns

_HEADINGS = ("DEPLOYMENT", "STATUS", "READY", "RUNNING", "QUEUED", "REQ/S", "ERR/S", "P50", "P99")
_COLOURS = {
    **dict.fromkeys(("RUNNING", "HEALTHY", "ALIVE"), "green"),
    **dict.fromkeys(("UNHEALTHY", "DEPLOY_FAILED", "UNREACHABLE"), "red"),
}


@dataclass
class Lines:
    """Printed plainly they stay whole. In a terminal they wrap below their own indent."""

    lines: list[Text]

    def __iter__(self) -> Iterator[str]:
        return (line.plain.rstrip() for line in self.lines)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            indent = len(line.plain) - len(line.plain.lstrip())
            for part in line[indent:].wrap(console, max(20, options.max_width - indent)):
                yield Text(" " * indent) + part


def render(client: Client, status: Json) -> Lines:
    lines: list[Text] = []
    for name, app in status["applications"].items():
        facts = [f"version {app['version']}", app_url(client, status, name) or "no route"]
        if app["watched_for_s"]:
            facts.append(f"watched for {app['watched_for_s']:.0f} s more")
        title = [
            Text(escape_controls(name), "bold"),
            _state(app["status"]),
            *map(Text, map(escape_controls, facts)),
        ]
        lines += [Text("  ").join(title), *_notes(app["message"], "  ", "yellow")]
        deployments = app["deployments"].values()
        heading, *rows = _table(_HEADINGS, [_row(one) for one in deployments], left=2)
        lines.append(Text("  ") + heading)
        for row, one in zip(rows, deployments, strict=True):
            lines += [Text("  ") + row, *_notes(_explanation(one), "    ", "dim")]
        lines.append(Text())
    if not lines:
        lines += [Text("No applications. Add one with `miniserve deploy MODULE:APP`."), Text()]
    nodes = [_node(name, node) for name, node in status["nodes"].items()]
    return Lines(lines + _table(("NODE", "STATUS", "REPLICAS", "RESERVED"), nodes, left=4))


def _row(deployment: Json) -> list[Text]:
    recent = deployment["recent"]
    ready = sum(replica["state"] == "RUNNING" for replica in deployment["replicas"])
    return [
        Text(escape_controls(deployment["name"]), "bold"),
        _state(deployment["status"]),
        Text(f"{ready}/{deployment['target_num_replicas']}"),
        Text(f"{deployment['running']:,}"),
        Text(f"{deployment['queued']:,}", "yellow" if deployment["queued"] else ""),
        Text(f"{recent['rps']:,.1f}"),
        Text(f"{recent['error_rps']:,.1f}", "red" if recent["error_rps"] else ""),
        Text(_duration(recent["p50_s"])),
        Text(_duration(recent["p99_s"])),
    ]


def _explanation(deployment: Json) -> str:
    kinds = Counter((one["state"].lower(), one["version"]) for one in deployment["replicas"])
    counts = [f"{n} {state} on {version or 'old code'}" for (state, version), n in kinds.items()]
    lines = [f"replicas: {', '.join(counts) or 'none'}", f"why: {deployment['why']}"]
    # The application's message already has the cause of a failure.
    if deployment["status"] in ("UPDATING", "UPSCALING", "DOWNSCALING"):
        lines.append(f"now: {deployment['message']}")
    elif deployment["scalings"]:
        lines.append(f"last change: {deployment['scalings'][-1]['message']}")
    return "\n".join(lines)


def _node(name: str, node: Json) -> list[Text]:
    amounts = []
    for kind, total in node["resources"].items():
        used = total - node["free"].get(kind, 0)
        scale, unit = (2**30, "GiB memory") if kind == "memory" else (1, kind)
        amounts.append(f"{round(used / scale, 2):g}/{round(total / scale, 1):g} {unit}")
    reserved = Text(escape_controls(", ".join(amounts)))
    return [
        Text(escape_controls(name)),
        _state(node["status"]),
        Text(str(node["replicas"])),
        reserved,
    ]


def _table(headings: tuple[str, ...], rows: list[list[Text]], left: int) -> list[Text]:
    """The first `left` columns align left."""
    heading_row = [Text(heading, "dim") for heading in headings]
    return align_columns([heading_row, *rows], left_aligned=range(left))


def _notes(text: str, indent: str, style: str) -> list[Text]:
    return [Text(indent + line, style) for line in escape_controls(text).splitlines()]


def _state(name: str) -> Text:
    return Text(name, _COLOURS.get(name, "yellow"))


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
