"""Prints docs/options.md from the declarations in miniserve/config/."""

import json

from miniserve import config
from miniserve.config.base import Options

INTRODUCTION = """\
# Options

<!-- Made by: python -m tests.support.options_page > docs/options.md -->

This page lists every option of a deployment, a config file and a cluster file. Times are in
seconds.

- An unknown option is refused, and the error suggests the closest valid name.
- An option of Ray Serve that is listed as refused is still accepted if it asks for nothing: if it
  is null, empty or Ray Serve's default.
- Null gives an option its default, unless its row gives null a meaning.
- `miniserve build` and `miniserve config` write only the options that you set.
  `miniserve status --json` shows the values in effect, including defaults.
- Changing an option that is marked ↻ replaces the replicas in a [rolling update](updates.md).
  `proxy_location` and the marked `http_options` instead take effect when the instance next starts.
- All other options change in place, with no restart.
"""
GROUPS = {
    config.DeploymentConfig: "A deployment",
    config.AutoscalingConfig: "`autoscaling_config`",
    config.ActorOptions: "`ray_actor_options`",
    config.CanaryConfig: "`canary`",
    config.LoggingConfig: "`logging_config`",
    config.ServeConfig: "A config file",
    config.ApplicationConfig: "An application",
    config.RuntimeEnv: "`runtime_env`",
    config.HTTPOptions: "`http_options`",
    config.TracingConfig: "`tracing_config`",
    config.gRPCOptions: "`grpc_options`",
    config.BackpressureConfig: "`backpressure_config`",
    config.AutoscalingPolicy: "A policy",
    config.ClusterConfig: "A cluster file",
    config.NodeTypeConfig: "A node type",
}
SIGNS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤"}


def row(key, field, schema):
    if field.is_required():
        default = "required"
    elif field.default is None or isinstance(field.default, Options):
        default = "unset"
    else:
        default = f"`{json.dumps(field.default)}`"
    kinds = [schema, *schema.get("anyOf", ())]
    bounds = [f"{SIGNS[name]} {kind[name]:,}" for kind in kinds for name in SIGNS if name in kind]
    bounds += [f"`{value}`" for kind in kinds for value in kind.get("enum", ())]
    restarts = " ↻" if field.json_schema_extra["restarts"] else ""
    return f"| `{key}` | {default} | {', '.join(bounds)} | {field.description}{restarts} |"


def page():
    parts = [INTRODUCTION]
    for group, title in GROUPS.items():
        schemas = group.model_json_schema()["properties"]
        rows = [row(key, field, schemas[key]) for key, field in group.model_fields.items()]
        header = ["| Option | Default | Range | Meaning |", "|---|---|---|---|"]
        parts.append("\n".join([f"## {title}\n", f"{group.__doc__}\n", *header, *rows, ""]))
        others = [
            f"| `{old}` | `{'` and `'.join(names)}`; the old name works, with a warning |"
            for old, names in group.renamed.items()
        ]
        others += [f"| `{key}` | Refused: {advice} |" for key, advice in group.unsupported.items()]
        if others:
            header = ["| Option of Ray Serve | In miniserve |", "|---|---|"]
            parts.append("\n".join([*header, *others, ""]))
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
