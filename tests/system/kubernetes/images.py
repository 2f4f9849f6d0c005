"""Container images made of this machine's own files, since tests reach no registry."""

import hashlib
import importlib.metadata
import io
import json
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from packaging.requirements import Requirement

import miniserve

PAUSE, MINISERVE = "localhost/pause:test", "localhost/miniserve:test"


def build(tools: Path, folder: Path, apps: dict[str, dict[str, str]]) -> list[Path]:
    """Write the archives. Like the Dockerfile's, miniserve's has only the `kubernetes` extra.

    `apps` has more images by their tags, each with the texts of the files that it adds.
    """
    busybox = next(tools.glob("**/bin/busybox"))
    wait = ["/bin/sh", "-c", "trap exit TERM; while :; do /bin/sleep 999 & wait; done"]
    shell = {"bin/sh": busybox, "bin/sleep": busybox}
    files = shell | python_files()
    files |= shared_libraries([path for name, path in files.items() if is_binary(name)])
    files["usr/local/bin/miniserve"] = b'#!/bin/sh\nexec python -m miniserve "$@"\n'
    environment = ["PATH=/usr/local/bin:/bin", "PYTHONHOME=/usr/local", "PYTHONPATH=/opt/packages"]
    environment += ["LD_LIBRARY_PATH=/usr/local/lib", "PYTHONUNBUFFERED=1"]
    archives = [
        write(folder / "pause.tar", PAUSE, [layer_of(shell)], {"Entrypoint": wait}),
        write(folder / "miniserve.tar", MINISERVE, [base := layer_of(files)], {"Env": environment}),
    ]
    for number, (tag, texts) in enumerate(apps.items()):
        layers = [base, layer_of({name: text.encode() for name, text in texts.items()})]
        settings = {"Env": environment, "WorkingDir": "/app"}
        archives.append(write(folder / f"app-{number}.tar", tag, layers, settings))
    return archives


def is_binary(name):
    return name.endswith((".so", "bin/python"))


def python_files():
    files = {"usr/local/bin/python": Path(sys.executable)}
    stdlib, package = Path(sysconfig.get_path("stdlib")), Path(miniserve.__file__).parent
    for entry in stdlib.iterdir():
        if not re.match(r"site-packages|test$|config-|idlelib|ensurepip", entry.name):
            for path in [entry, *entry.rglob("*")]:
                files[f"usr/local/lib/{path.relative_to(stdlib.parent)}"] = path
    for path in package.rglob("*"):
        files[f"opt/packages/{path.relative_to(package.parent)}"] = path
    for name in requirements("miniserve", {"kubernetes"}):
        for path in importlib.metadata.files(name):
            if ".." not in path.parts:
                files[f"opt/packages/{path}"] = Path(path.locate())
    return {name: path for name, path in files.items() if path.is_file() and ".opt-" not in name}


def requirements(name, extras):
    found = set()
    for need in map(Requirement, importlib.metadata.requires(name) or []):
        if not need.marker or any(need.marker.evaluate({"extra": e}) for e in extras | {""}):
            found |= {need.name} | requirements(need.name, need.extras)
    return found


def shared_libraries(binaries):
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    libraries = re.findall(r"=> (/\S+)", listing)
    loaders = re.findall(r"^\t(/\S+) \(", listing, re.MULTILINE)
    files = {f"usr/local/lib/{Path(path).name}": Path(path) for path in libraries}
    return files | {path[1:]: Path(path) for path in loaders}


def layer_of(files):
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        folders = {str(parent) for name in files for parent in Path(name).parents} - {"."}
        for name in sorted(folders | {"tmp"}):
            info = tarfile.TarInfo(name)
            info.type, info.mode = tarfile.DIRTYPE, 0o1777 if name == "tmp" else 0o755
            tar.addfile(info)
        for name, source in files.items():
            if isinstance(source, Path):
                # With its time, or Python would not trust the bytecode beside it.
                add(tar, name, source.read_bytes(), int(source.stat().st_mtime))
            else:
                add(tar, name, source)
    return layer.getvalue()


def write(archive, tag, layers, settings):
    config = {
        "os": "linux",
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "config": settings,
        "rootfs": {
            "type": "layers",
            "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}" for layer in layers],
        },
    }
    names = [f"layer-{number}.tar" for number in range(len(layers))]
    manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": names}]
    with tarfile.open(archive, "w") as tar:
        for name, layer in zip(names, layers, strict=True):
            add(tar, name, layer)
        add(tar, "config.json", json.dumps(config).encode())
        add(tar, "manifest.json", json.dumps(manifest).encode())
    return archive


def add(tar, name, data, mtime=0):
    info = tarfile.TarInfo(name)
    info.size, info.mode, info.mtime = len(data), 0o755, mtime
    tar.addfile(info, io.BytesIO(data))
