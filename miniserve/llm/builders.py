"""The applications that `miniserve.llm` builds."""

from collections import Counter
from pathlib import Path
from typing import Any

from miniserve.api.deployment import deployment
from miniserve.app.deployment import Application
from miniserve.config.yaml_file import read_options
from miniserve.engines.deployment import command
from miniserve.exceptions import ConfigError
from miniserve.llm.commands import plan_launch
from miniserve.llm.config import LLMConfig, LLMServingArgs
from miniserve.llm.ingress import OpenAiIngress

# Requests wait in their model's queue, so the endpoint itself must never be full.
_INGRESS_OPTIONS = {"max_ongoing_requests": 10_000, "ray_actor_options": {"num_cpus": 0}}
# Long enough for a typical answer to end during an update.
_DRAIN_TIMEOUT_S = 120
_ACCELERATOR_SHARE = 0.001


def build_openai_app(args: LLMServingArgs | dict[str, Any]) -> Application[Any]:
    """One endpoint for several models. Each model is a deployment.

    An entry of `llm_configs` is an `LLMConfig`, a dict, or the path of a YAML file.
    """
    if isinstance(args, dict):
        args = LLMServingArgs.parse(_with_files_read(args), "args")
    ids = Counter(config.model_id for config in args.llm_configs)
    repeated_id, count = ids.most_common(1)[0]
    if count > 1:
        raise ConfigError(f"llm_configs has the model_id {repeated_id!r} twice.")

    models = {config.model_id: build_llm_deployment(config) for config in args.llm_configs}
    names = {config.model_id: plan_launch(config).required_name for config in args.llm_configs}
    options: dict[str, Any] = _INGRESS_OPTIONS | {"graceful_shutdown_timeout_s": _DRAIN_TIMEOUT_S}
    options |= args.ingress_deployment_config
    return deployment(OpenAiIngress, **options).bind(models, names)


def _with_files_read(args: dict[str, Any]) -> dict[str, Any]:
    entries = args.get("llm_configs")
    if not isinstance(entries, list):
        return args
    configs = [
        read_options(Path(entry), LLMConfig) if isinstance(entry, str) else entry
        for entry in entries
    ]
    return args | {"llm_configs": configs}


def build_llm_deployment(
    llm_config: LLMConfig | dict[str, Any],
    *,
    name_prefix: str | None = None,
    override_serve_options: dict[str, Any] | None = None,
) -> Application[Any]:
    """One model without the endpoint, as from `serve.command`. As an ingress it hides no route."""
    config = llm_config if isinstance(llm_config, LLMConfig) else LLMConfig.parse(llm_config)
    launch = plan_launch(config)
    name = config.model_id.replace("/", "--").replace(".", "_")
    options: dict[str, Any] = {
        "name": f"{name_prefix or 'LLMServer:'}{name}",
        "max_ongoing_requests": launch.parallelism,
        "graceful_shutdown_timeout_s": _DRAIN_TIMEOUT_S,
        **config.deployment_config,
        **(override_serve_options or {}),
    }

    reservation = dict(options.get("ray_actor_options") or {})
    if launch.num_gpus:
        reservation.setdefault("num_gpus", launch.num_gpus)
    if config.runtime_env is not None:
        reservation.setdefault("runtime_env", config.runtime_env.model_dump())
    if config.accelerator_type is not None:
        accelerator = {f"accelerator_type:{config.accelerator_type}": _ACCELERATOR_SHARE}
        reservation["resources"] = accelerator | reservation.get("resources", {})
    if reservation:
        options["ray_actor_options"] = reservation
    return command(launch.command, health_path=config.health_path, **options).bind()
