"""Finding the GPUs of this machine, or of this container, without initialising CUDA."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_GPU_ID = re.compile(r"[0-9]|GPU-|MIG-")
_LISTED_UUID = re.compile(r"\(UUID: ((?:GPU|MIG)-[^)]+)\)")
_LIST_TIMEOUT_S = 30
"""The driver takes seconds for each GPU if it has to be loaded."""


class _Gpu(NamedTuple):
    uuid: str
    mig_uuids: list[str]
    """Its partitions. CUDA can use only these, if there are any."""


def gpu_ids(root: Path = Path("/")) -> list[str]:
    """The devices that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    named = named_devices(os.environ)
    if named is not None:
        return named
    listed = _list_gpus()
    if listed is None:  # The driver's tools are not installed.
        return [str(index) for index, _ in enumerate((root / "dev").glob("nvidia[0-9]*"))]
    return [str(index) for index, _ in enumerate(listed)]


def named_devices(node: Mapping[str, str]) -> list[str] | None:
    """The node's devices by name, or None if they are simply all those that CUDA numbers."""
    listed = _list_gpus()
    if "CUDA_VISIBLE_DEVICES" in node:
        named = parse_gpu_ids(node["CUDA_VISIBLE_DEVICES"])
        if not listed:
            return named
        # As in CUDA, the list ends at an index that no device has.
        return list(takewhile(lambda name: not name.isdecimal() or int(name) < len(listed), named))

    gpus = listed or []
    # A privileged container sees every GPU, although the device plugin has assigned only these.
    assigned = set(node.get("NVIDIA_VISIBLE_DEVICES", "").split(","))
    devices = [uuid for gpu in gpus for uuid in gpu.mig_uuids or [gpu.uuid]]
    own = [uuid for uuid in devices if uuid in assigned]
    if own and own != devices:
        return own
    if any(gpu.mig_uuids for gpu in gpus):
        return devices  # A partition has no index.
    return None


def parse_gpu_ids(visible: str) -> list[str]:
    """The devices in a value of CUDA_VISIBLE_DEVICES."""
    entries = [entry.strip() for entry in visible.split(",")]
    # As in CUDA, the list ends at the first entry that names no device.
    return list(takewhile(_GPU_ID.match, entries))


@functools.cache
def _list_gpus() -> list[_Gpu] | None:
    """What `nvidia-smi -L` lists. A device file may exist for a GPU that may not be opened."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return None
    try:
        listing = subprocess.run(
            [program, "-L"], capture_output=True, text=True, timeout=_LIST_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    gpus: list[_Gpu] = []
    for uuid in _LISTED_UUID.findall(listing.stdout):
        if uuid.startswith("GPU-"):
            gpus.append(_Gpu(uuid, []))
        elif gpus:
            gpus[-1].mig_uuids.append(uuid)
    return gpus
