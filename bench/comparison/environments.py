"""What must be in place before anything is measured: peers, the model, a closed network."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import psutil

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "miniserve-bench")
PROGRAMS = Path(__file__).parents[1] / "programs"
MODEL = "Xenova/all-MiniLM-L6-v2"

_FOR_THE_MODEL = ["numpy", "onnxruntime", "orjson", "tokenizers<1"]
# Starlette and uvicorn are miniserve's own dependencies, so they need no environment.
_PACKAGES = {
    "mosec": ["mosec", *_FOR_THE_MODEL],
    "litserve": ["litserve", "httptools", "uvloop", *_FOR_THE_MODEL],
    "bentoml": ["bentoml", "httptools", "uvloop", *_FOR_THE_MODEL],
    "ray": ["ray[serve]", "httptools", "uvloop", *_FOR_THE_MODEL],
}


def package_of(server):
    if server == "ceiling":
        return "uvloop"
    return server.removesuffix("-haproxy")


def python_of(server):
    package = package_of(server)
    if package not in _PACKAGES:
        return sys.executable
    return str(CACHE / package / "bin/python")


def install(server, further_packages):
    """Give a peer its environment, and whichever packages that still lacks."""
    package = package_of(server)
    if package not in _PACKAGES:
        return
    folder = CACHE / package
    record = folder / "installed.txt"
    packages = [*_PACKAGES[package], *further_packages]
    if record.exists() and set(packages) <= set(record.read_text().split()):
        return
    print(f"Installing {package} in {folder}", flush=True)
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([python_of(server), "-m", "pip", "install", "--quiet", *packages], check=True)
    record.write_text("\n".join(packages))


def image_packages():
    """What a peer needs for the image model: the releases that miniserve runs it with."""
    try:
        versions = {name: importlib.metadata.version(name) for name in ("torch", "pillow")}
    except importlib.metadata.PackageNotFoundError:
        sys.exit("The images case needs: pip install torch transformers pillow scikit-learn")
    return [f"{name}=={version.partition('+')[0]}" for name, version in versions.items()]


def export_image_model():
    """The file with the image model, in a form that PyTorch alone can load."""
    path = CACHE / f"resnet-50-{importlib.metadata.version('torch')}.pt2"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        subprocess.run([sys.executable, PROGRAMS / "export_image_model.py", path], check=True)
    return str(path)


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
