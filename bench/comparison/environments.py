"""What must be in place before anything is measured: peers, the model, a closed network."""

import os
import subprocess
import sys
from pathlib import Path

import psutil

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "miniserve-bench")
MODEL = "Xenova/all-MiniLM-L6-v2"

_FOR_THE_MODEL = ["numpy", "onnxruntime", "orjson", "tokenizers>=1"]
# Starlette and uvicorn are miniserve's own dependencies, so they need no environment.
_PACKAGES = {
    "mosec": ["mosec", *_FOR_THE_MODEL],
    "litserve": ["litserve", "httptools", "uvloop", *_FOR_THE_MODEL],
    "ray": ["ray[serve]", "httptools", "uvloop", *_FOR_THE_MODEL],
}


def package_of(server):
    return server.removesuffix("-haproxy")


def python_of(server):
    """The server's interpreter. A peer is installed the first time that it is asked for."""
    if (server := package_of(server)) not in _PACKAGES:
        return sys.executable
    folder, packages = CACHE / server, _PACKAGES[server]
    python, record = str(folder / "bin/python"), folder / "installed.txt"
    if not record.exists() or record.read_text().split() != packages:
        print(f"Installing {server} in {folder}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        record.write_text("\n".join(packages))
    return python


def version_of(server):
    code = f"import importlib.metadata as m; print(m.version({server!r}))"
    return subprocess.check_output([python_of(server), "-c", code], text=True).strip()


def fetch_model():
    """The folder with the model's files."""
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        sys.exit('The embed case needs the model\'s libraries: pip install ".[examples]"')
    hf_hub_download(MODEL, "onnx/model.onnx")
    return os.path.dirname(hf_hub_download(MODEL, "tokenizer.json"))


def has_only_loopback():
    return [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]


def on_loopback(*command):
    """The command, in a network namespace of its own. It needs root, or user namespaces."""
    unshare = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
    return [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]


def ray_variables(home):
    """Ray asks cloud metadata addresses when it starts, unless its home has this file."""
    Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0"}
