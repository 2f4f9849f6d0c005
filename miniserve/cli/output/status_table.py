"""Renders the status for people: a table for each application, then a table of the nodes.

A head of an earlier release sends none of the fields that are read with `get`.
"""

from collections import Counter
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from miniserve.cli.output.canary_note import describe_canary
from miniserve.cli.output.console import app_url, format_duration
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
_VERSION_HEADINGS = ["VERSION", "READY", "RUNNING", "REQ/S", "ERR/S", "P50", "P99"]
_REPLICA_HEADINGS = ["REPLICA", "STATE", "NODE", "PID", "MEMORY", "CPU", "RUNNING", "OLDEST"]
_NODE_HEADINGS = ["NODE", "STATUS", "REPLICAS", "RESERVED"]
_TEMPLATE_HEADINGS = ["TEMPLATE", "NODE", "APP", "HOLDS", "MEMORY", "SAVES"]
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


def render_status(client: Client, status: Json, all_replicas: bool = False) -> StatusPage:
    lines: list[Text] = []
    config_file = status.get("config_file")
    if config_file and config_file["error"]:
        lines += _notes(f"{config_file['path']} is not applied: {config_file['error']}", "", "red")
        lines.append(Text())
    for name, app in status["applications"].items():
        lines.append(_app_title(name, app, app_url(client, status, name)))
        lines += _notes(app["message"], _INDENT, "yellow")
        for warning in app.get("warnings", []):
            lines += _notes(f"warning: {warning}", _INDENT, "yellow")
        if app.get("canary"):
            lines += _notes(describe_canary(name, app), _INDENT, "cyan")
        lines += _deployment_table(app, all_replicas)
        lines.append(Text())
    if not lines:
        lines += [Text("No applications. Add one with `miniserve deploy MODULE:APP`."), Text()]
    if status.get("grpc_options"):
        lines += [Text(f"gRPC is served on port {status['grpc_options']['port']}."), Text()]
    node_rows = [_node_row(name, node) for name, node in status["nodes"].items()]
    lines += _table(_NODE_HEADINGS, node_rows, text_columns=len(_NODE_HEADINGS))
    for name, obstacle in status.get("pending_nodes", {}).items():
        lines += _notes(f"{name} has not joined: {obstacle}", _INDENT, "yellow")
    outdated = [name for name, node in status["nodes"].items() if node.get("is_outdated")]
    if outdated:
        lines += _notes(f"outdated, and to be replaced: {', '.join(outdated)}", _INDENT, "yellow")
    template_rows = [
        _template_row(name, template)
        for name, node in status["nodes"].items()
        for template in node.get("templates", [])
    ]
    if template_rows:
        lines += [Text(), *_table(_TEMPLATE_HEADINGS, template_rows, text_columns=4)]
    return StatusPage(lines)


def _app_title(name: str, app: Json, url: str | None) -> Text:
    parts = [
        _escaped(name, "bold"),
        _coloured_status(app["status"]),
        _escaped(f"version {app['version']}"),
        _escaped(url or "no route"),
    ]
    if app.get("api_keys"):
        parts.append(Text("needs an API key"))
    if app["watched_for_s"]:
        parts.append(Text(f"watched for {app['watched_for_s']:.0f} s more"))
    return Text("  ").join(parts)


def _deployment_table(app: Json, all_replicas: bool) -> list[Text]:
    """Return a row for each deployment, with its versions and an explanation below it."""
    deployments = list(app["deployments"].values())
    cells = [_deployment_row(deployment) for deployment in deployments]
    heading, *rows = _table(_APP_HEADINGS, cells, text_columns=2)
    lines = [Text(_INDENT) + heading]
    for row, deployment in zip(rows, deployments, strict=True):
        lines.append(Text(_INDENT) + row)
        lines += [Text(2 * _INDENT) + line for line in _version_table(app, deployment)]
        lines += _notes(_describe_problems(deployment), 2 * _INDENT, "red")
        lines += _notes(_describe_symptoms(deployment), 2 * _INDENT, "yellow")
        lines += [Text(2 * _INDENT) + line for line in _replica_table(deployment, all_replicas)]
        lines += _notes(_explanation(deployment), 2 * _INDENT, "dim")
    return lines


def _sides(deployment: Json) -> list[Json]:
    """The deployment, and its canary if it has one."""
    if deployment.get("canary"):
        return [deployment, deployment["canary"]]
    return [deployment]


def _deployment_row(deployment: Json) -> list[Text]:
    """The figures of the deployment and its canary together."""
    sides = _sides(deployment)
    ready = sum(_count_ready(side["replicas"]) for side in sides)
    queued = sum(side["queued"] for side in sides)
    latency = deployment["recent"]
    if len(sides) > 1:  # Two percentiles cannot be added. The table of versions has both.
        latency = {"p50_s": None, "p99_s": None}
    status = _coloured_status(deployment["status"])
    if any(side.get("problems") for side in sides):
        status.style = "red"
    elif any(side.get("symptoms") for side in sides):
        status.style = "yellow"
    return [
        _escaped(deployment["name"], "bold"),
        status,
        Text(f"{ready}/{deployment['target_num_replicas']}"),
        Text(f"{sum(side['running'] for side in sides):,}"),
        Text(f"{queued:,}", "yellow" if queued else ""),
        Text(f"{sum(side['recent']['rps'] for side in sides):,.1f}"),
        _error_rate(sum(side["recent"]["error_rps"] for side in sides)),
        Text(format_duration(latency["p50_s"])),
        Text(format_duration(latency["p99_s"])),
    ]


def _version_table(app: Json, deployment: Json) -> list[Text]:
    """Return the old and the new version side by side, or nothing if there is only one."""
    rows_by_role: dict[str, list[list[Text]]] = {"old": [], "new": []}
    for side in _sides(deployment):
        for revision in side.get("revisions", []):
            if revision["is_current"] or revision["num_replicas"]:
                role = _role(app, deployment, side, revision)
                rows_by_role[role].append(_version_row(role, side, revision))
    rows = rows_by_role["old"] + rows_by_role["new"]
    if len(rows) < 2:
        return []
    return _table(_VERSION_HEADINGS, rows, text_columns=1)


def _role(app: Json, deployment: Json, side: Json, revision: Json) -> str:
    if deployment.get("canary"):
        return "old" if side is deployment else "new"
    latest = app["deploys"][-1]
    if latest["outcome"] == "rolled_back" or latest.get("returns_to"):
        return "old" if revision["is_current"] else "new"
    return "new" if revision["is_current"] else "old"


def _version_row(role: str, side: Json, revision: Json) -> list[Text]:
    recent = revision["recent"]
    replicas = [one for one in side["replicas"] if _version_id(one) == _version_id(revision)]
    return [
        _escaped(f"{role} {_version_id(revision)}"),
        Text(str(_count_ready(replicas))),
        Text(f"{revision['running']:,}"),
        Text(f"{recent['rps']:,.1f}"),
        _error_rate(recent["error_rps"]),
        Text(format_duration(recent["service_p50_s"])),
        Text(format_duration(recent["service_p99_s"])),
    ]


def _version_id(item: Json) -> str:
    """The application's version of a deployment, a revision or a replica."""
    return item.get("app_version", item["version"]) or "old code"


def _count_ready(replicas: list[Json]) -> int:
    return sum(1 for replica in replicas if replica["state"] == "RUNNING")


def _error_rate(error_rps: float) -> Text:
    return Text(f"{error_rps:,.1f}", "red" if error_rps else "")


def _describe_problems(deployment: Json) -> str:
    lines = []
    for side in _sides(deployment):
        label = "problem" if side is deployment else "canary problem"
        for problem in side.get("problems", []):
            lines.append(f"{label}: {problem['kind']}: {problem['message']}")
    return "\n".join(lines)


def _describe_symptoms(deployment: Json) -> str:
    symptoms = [symptom for side in _sides(deployment) for symptom in side.get("symptoms", [])]
    return "\n".join(f"{symptom['kind']}: {symptom['message']}" for symptom in symptoms)


def _replica_table(deployment: Json, all_replicas: bool) -> list[Text]:
    """Without `all_replicas`, it has only those that a problem or a symptom names."""
    rows: list[list[Text]] = []
    for side in _sides(deployment):
        named = {one["replica_id"] for one in side.get("problems", []) + side.get("symptoms", [])}
        shown = [one for one in side["replicas"] if all_replicas or one["replica_id"] in named]
        rows += map(_replica_row, shown)
    if not rows:
        return []
    return _table(_REPLICA_HEADINGS, rows, text_columns=3)


def _replica_row(replica: Json) -> list[Text]:
    memory = "-"
    cpu = "-"
    if replica.get("memory_bytes") is not None:
        memory = f"{replica['memory_bytes'] / 2**20:,.0f} MiB"
        cpu = f"{replica['cpu']:.0%}"
    return [
        _escaped(replica["replica_id"]),
        _coloured_status(replica["state"]),
        _escaped(replica["node_id"] or "-"),
        Text(str(replica["pid"] or "-")),
        Text(memory),
        Text(cpu),
        Text(str(replica.get("running", "-"))),
        Text(format_duration(replica.get("oldest_request_s"))),
    ]


def _explanation(deployment: Json) -> str:
    """Return lines that say which replicas there are, and why there are that many."""
    groups = Counter(
        f"{replica['state'].lower()} on {_version_id(replica)}"
        for side in _sides(deployment)
        for replica in side["replicas"]
    )
    replicas = ", ".join(f"{count} {group}" for group, count in groups.items())
    lines = [f"replicas: {replicas or 'none'}", f"why: {deployment['why']}"]
    # A failure is left out here, since the application's message has its cause.
    if deployment["status"] in ("UPDATING", "UPSCALING", "DOWNSCALING"):
        lines.append(f"now: {_message(deployment)}")
    elif deployment["scalings"]:
        lines.append(f"last change: {deployment['scalings'][-1]['message']}")
    warm_start = deployment.get("warm_start", {})
    if warm_start.get("templates") and warm_start["startup_s"] is not None:
        warm = format_duration(warm_start["startup_s"])
        cold = format_duration(warm_start["cold_startup_s"])
        lines.append(f"start: {warm} from a template, and {cold} without")
    if warm_start.get("note"):
        lines.append(f"start: {warm_start['note']}")
    canary = deployment.get("canary")
    if canary and canary["status"] != "HEALTHY":
        lines.append(f"canary: {_message(canary)}")
    return "\n".join(lines)


def _message(deployment: Json) -> str:
    """In the JSON, the message names the deployment's version."""
    message: str = deployment["message"]
    return message.replace(deployment["version"], _version_id(deployment))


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


def _template_row(node: str, template: Json) -> list[Text]:
    holds = ", ".join(template["libraries"])
    if template["kind"] == "model":
        holds = f"the model of {', '.join(template['deployments']) or 'an old version'}"
    return [
        _escaped(template["id"]),
        _escaped(node),
        _escaped(template["app"]),
        _escaped(holds),
        Text(f"{template['memory_bytes'] / 2**20:,.0f} MiB"),
        Text(format_duration(template["saved_s"])),
    ]


def _format_reserved(resource: str, reserved: float, total: float) -> str:
    unit = resource
    if resource == "memory":
        unit = "GiB memory"
        reserved /= 2**30
        total /= 2**30
    return f"{round(reserved, 2):g}/{round(total, 1):g} {unit}"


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
