"""Each engine's command line, and how many requests it works on at once."""

import json
import os
from typing import Any, NamedTuple

from miniserve.config import DeploymentConfig
from miniserve.engines.process import HOST, PORT_PLACEHOLDER
from miniserve.exceptions import ConfigError
from miniserve.llm.config import LLMConfig

_ADDRESS = ["--host", HOST, "--port", PORT_PLACEHOLDER]
_LLAMA_SLOTS = 4
_VLLM_SEQUENCES = 256
_TRANSFORMERS_BATCHED_REQUESTS = 16


class Launch(NamedTuple):
    command: list[str]
    parallelism: int
    num_gpus: int = 0
    required_name: str | None = None
    """The `model` that the engine insists on, if it cannot be given an alias."""


def plan_launch(config: LLMConfig) -> Launch:
    flags = {
        name.lstrip("-").replace("_", "-"): value for name, value in config.engine_kwargs.items()
    }
    for name in {"host", "port"} & flags.keys():
        raise ConfigError(f"model {config.model_id}: each replica sets its own {name}. Remove it.")
    wanted = config.deployment_config.get("max_ongoing_requests")
    match config.engine:
        case "llama.cpp":
            return _llama_cpp(config, flags, wanted)
        case "transformers":
            return _transformers(config, flags, wanted)
        case "vllm":
            return _vllm(config, flags, wanted)
    command = [*(config.command or ()), *_as_words(flags)]
    return Launch(command, wanted or DeploymentConfig().max_ongoing_requests)


def _llama_cpp(config: LLMConfig, flags: dict[str, Any], wanted: int | None) -> Launch:
    source = os.path.expanduser(config.source)
    is_file = source.lower().endswith(".gguf") or os.path.isabs(source)
    if "np" in flags:
        flags["parallel"] = flags.pop("np")
    if "max-model-len" in flags:  # The context is divided among the slots.
        length = _count(config, flags, "max-model-len", 0)
        del flags["max-model-len"]
        flags["ctx-size"] = length * _count(config, flags, "parallel", wanted or _LLAMA_SLOTS)
    slots = _count(config, flags, "parallel", wanted or _LLAMA_SLOTS)
    command = ["llama-server", "--model" if is_file else "--hf-repo", source]
    command += ["--alias", config.model_id, *_ADDRESS, *_as_words(flags)]
    return Launch(command, slots)


def _transformers(config: LLMConfig, flags: dict[str, Any], wanted: int | None) -> Launch:
    source = os.path.expanduser(config.source)
    parallelism = _TRANSFORMERS_BATCHED_REQUESTS if flags.get("continuous-batching") else 1
    command = ["transformers", "serve", source, *_ADDRESS, *_as_words(flags)]
    required_name = None if source == config.model_id else source
    return Launch(command, wanted or parallelism, required_name=required_name)


def _vllm(config: LLMConfig, flags: dict[str, Any], wanted: int | None) -> Launch:
    sequences = _count(config, flags, "max-num-seqs", wanted or _VLLM_SEQUENCES)
    if config.model_loading_config.tokenizer_source:
        flags["tokenizer"] = config.model_loading_config.tokenizer_source
    command = ["vllm", "serve", os.path.expanduser(config.source)]
    command += ["--served-model-name", config.model_id, *_ADDRESS, *_as_words(flags)]
    num_gpus = 1
    for name in ("tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"):
        num_gpus *= _count(config, dict(flags), name, 1)
    return Launch(command, sequences, num_gpus)


def _count(config: LLMConfig, flags: dict[str, Any], name: str, default: int) -> int:
    """The value of a flag, which is added to `flags` if it is missing."""
    value = flags.setdefault(name, default)
    if type(value) is not int or value < 1:
        raise ConfigError(f"model {config.model_id}: {name} should be 1 or more, got {value!r}.")
    return value


def _as_words(flags: dict[str, Any]) -> list[str]:
    words = []
    for name, value in flags.items():
        match value:
            case None:
                pass
            case bool():
                words.append(f"--{name}" if value else f"--no-{name}")
            case dict():
                words += [f"--{name}", json.dumps(value)]
            case list():
                words += [f"--{name}", *map(str, value)]
            case _:
                words += [f"--{name}", str(value)]
    return words
