"""The options of `miniserve.llm`."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict

from miniserve.config import RuntimeEnv
from miniserve.config.base import Options
from miniserve.config.fields import Json, Name, option

EngineName = Literal["llama.cpp", "transformers", "vllm"]

_OTHER_SPELLINGS = {"llamacpp": "llama.cpp", "llama_cpp": "llama.cpp", "llama-server": "llama.cpp"}
_OWN_COMMAND = "give the engine's whole command line as `command`"


def _spell_engine(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    return _OTHER_SPELLINGS.get(name.lower(), name.lower())


class ModelLoadingConfig(Options):
    model_config = ConfigDict(protected_namespaces=())
    place = "inside model_loading_config"

    model_id: Name = option(..., "The name that clients give as `model`.")
    model_source: str | None = option(None, "A Hugging Face id or a path. If unset, model_id.")
    tokenizer_source: str | None = option(None, "For vLLM: the tokenizer, if it is elsewhere.")


class LLMConfig(Options):
    """One model, and the engine that runs it."""

    model_config = ConfigDict(protected_namespaces=())
    place = "on an entry of llm_configs"
    unsupported: ClassVar = {
        "server_cls": _OWN_COMMAND,
        "lora_config": "give the engine its adapters in engine_kwargs",
        "accelerator_config": "set ray_actor_options in deployment_config",
        "placement_group_config": "set ray_actor_options in deployment_config",
        "callback_config": _OWN_COMMAND,
    }

    model_loading_config: ModelLoadingConfig = option(..., "The model's name and its weights.")
    llm_engine: Annotated[EngineName | None, BeforeValidator(_spell_engine)] = option(
        None, "If unset, llama.cpp for a .gguf file, and otherwise vllm."
    )
    command: list[str] | None = option(
        None, 'Any other engine: its command line, with "{port}" in it.', min_length=1
    )
    health_path: str = option("/health", "The engine is ready when a GET of this succeeds.")
    engine_kwargs: dict[str, Json] = option({}, "Flags for the engine, without their dashes.")
    deployment_config: dict[str, Any] = option({}, "Options of the model's deployment.")
    runtime_env: RuntimeEnv | None = option(None, "The environment of the engine.")
    accelerator_type: str | None = option(
        None, "Only use nodes that have the resource accelerator_type:NAME."
    )
    log_engine_metrics: bool = option(True, "No effect.")
    experimental_configs: dict[str, Json] = option({}, "No effect.")

    @property
    def model_id(self) -> str:
        return self.model_loading_config.model_id

    @property
    def source(self) -> str:
        return self.model_loading_config.model_source or self.model_id

    @property
    def engine(self) -> EngineName | None:
        """None if the config has its own command."""
        if self.command is not None:
            return None
        if self.llm_engine is not None:
            return self.llm_engine
        return "llama.cpp" if self.source.lower().endswith(".gguf") else "vllm"


class LLMServingArgs(Options):
    """The argument of `build_openai_app`."""

    place = "in the args of build_openai_app"
    unsupported: ClassVar = {"ingress_cls_config": "put a deployment of your own in front"}

    llm_configs: list[LLMConfig] = option(..., "The models.", min_length=1)
    ingress_deployment_config: dict[str, Any] = option({}, "Options of the endpoint's deployment.")
