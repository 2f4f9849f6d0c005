"""The environment variables that an application's process gets, on top of its node's.

They have these sources, and each overrides those before it:

1. the CPUs and GPUs that a replica has reserved
2. `env_vars`, in which `${NAME}` stands for the node's variable of that name
3. the `pip` environment, whose commands come first on PATH

Expanded values may be secrets. They go only to the process, and no error message contains them.
"""

import math
import os
import re
import sysconfig
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from miniserve.exceptions import MiniserveError
from miniserve.worker import gpus

Variables = Mapping[str, str]

_PLACEHOLDER = re.compile(r"(?P<dollars>\$+)\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
_OPENMP_THREADS = "OMP_NUM_THREADS"
_THREAD_COUNTS = (_OPENMP_THREADS, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")
_DEVICES = "CUDA_VISIBLE_DEVICES"
_DEVICE_ORDER = "CUDA_DEVICE_ORDER"
_DEFAULT_DEVICE_ORDER = "FASTEST_FIRST"


class Reservation(NamedTuple):
    """What the controller has set aside on this node for a replica."""

    cpus: float
    gpus: Sequence[int]
    """Indexes into the node's list of devices."""


def for_process(
    env_vars: Variables, folder: str | None, reservation: Reservation | None, node: Variables
) -> dict[str, str]:
    """The variables to add to the node's, for a process that starts in `folder`.

    A builder has no reservation. Raises MiniserveError if this node cannot satisfy `env_vars`.
    """
    added = _for_folder(folder, node)
    from_node = {**node, **added}
    own = {key: _expand(key, value, from_node) for key, value in env_vars.items()}
    if reservation:
        added |= _thread_counts(reservation.cpus, from_node | own)
    return added | own | _devices(own, reservation, node)


def for_virtualenv(folder: str, current: Variables) -> dict[str, str]:
    """The variables that activate a virtual environment, in a process that has `current`."""
    path = current.get("PATH", os.defpath)
    # The environment inherits the worker's packages, so it needs their programs too.
    folders = [os.path.join(folder, "bin"), path, sysconfig.get_path("scripts")]
    return {"VIRTUAL_ENV": folder, "PATH": os.pathsep.join(filter(None, folders))}


def _for_folder(folder: str | None, node: Variables) -> dict[str, str]:
    """The variables that must change because the process starts in another folder than its node."""
    if folder is None:
        return {}
    added = {"PWD": folder}
    if node.get("PYTHONPATH"):
        entries = node["PYTHONPATH"].split(os.pathsep)
        added["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, entries))
    return added


def _expand(key: str, value: str, node: Variables) -> str:
    """Replace each `${NAME}`. Directly before a `{NAME}`, and only there, `$$` stands for `$`."""

    def replace(match: re.Match[str]) -> str:
        name = match["name"]
        pairs, unpaired = divmod(len(match["dollars"]), 2)
        if not unpaired:
            return "$" * pairs + "{" + name + "}"
        if name not in node:
            raise MiniserveError(
                f"runtime_env: {key} in env_vars uses ${{{name}}}, but {name} is not set on the "
                f"node. Start the node with it, or write $${{{name}}} to keep the text as it is."
            )
        return "$" * pairs + node[name]

    return _PLACEHOLDER.sub(replace, value)


def _thread_counts(cpus: float, current: Variables) -> dict[str, str]:
    """Limit numeric libraries to the reserved CPUs, except where a count is already set."""
    # The other libraries fall back to OpenMP's count, so setting theirs would override it.
    if not cpus or current.get(_OPENMP_THREADS):
        return {}
    threads = max(1, math.floor(cpus))
    return {name: str(threads) for name in _THREAD_COUNTS if not current.get(name)}


def _devices(own: Variables, reservation: Reservation | None, node: Variables) -> dict[str, str]:
    """Give a process its GPUs, none of which is outside the node's CUDA_VISIBLE_DEVICES."""
    allowed = gpus.named_devices(node)
    added = {}
    if _DEVICES in own:
        if allowed is not None:
            added[_DEVICES] = _named_devices(own[_DEVICES], allowed, is_replica=bool(reservation))
    elif reservation and reservation.gpus:
        added[_DEVICES] = _reserved_devices(reservation.gpus, allowed)

    # In another order, the node's indexes would name other devices.
    node_devices = gpus.parse_gpu_ids(added.get(_DEVICES, node.get(_DEVICES, "")))
    if _DEVICE_ORDER in own and any(device.isdigit() for device in node_devices):
        added[_DEVICE_ORDER] = node.get(_DEVICE_ORDER, _DEFAULT_DEVICE_ORDER)
    return added


def _named_devices(value: str, allowed: Sequence[str], *, is_replica: bool) -> str:
    """Check the devices that `env_vars` names against those that the node allows."""
    named = gpus.parse_gpu_ids(value)
    usable = [device for device in named if device in allowed]
    if usable == named:
        return value
    if not is_replica:
        return ",".join(usable)  # A builder runs on the head, which need not have the devices.
    raise MiniserveError(
        f"runtime_env: {_DEVICES} in env_vars names a device outside the node's own, which is "
        f"{','.join(allowed)!r}. Name devices as that list does, or reserve them with num_gpus."
    )


def _reserved_devices(indexes: Sequence[int], allowed: Sequence[str] | None) -> str:
    """Translate indexes into device ids. A node that declares more GPUs than it has shares them."""
    if allowed is None:
        return ",".join(map(str, indexes))
    if not allowed:
        return ""
    devices = [allowed[index % len(allowed)] for index in indexes]
    return ",".join(dict.fromkeys(devices))
