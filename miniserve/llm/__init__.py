"""Language models behind one OpenAI-compatible endpoint. The core never imports this package.

config.py     the options, in Ray Serve's shape
commands.py   each engine's command line
builders.py   the deployments
ingress.py    the endpoint, with `bodies.py` and `errors.py`
"""

from miniserve.llm.builders import build_llm_deployment, build_openai_app
from miniserve.llm.config import LLMConfig, LLMServingArgs, ModelLoadingConfig

__all__ = [
    "LLMConfig",
    "LLMServingArgs",
    "ModelLoadingConfig",
    "build_llm_deployment",
    "build_openai_app",
]
