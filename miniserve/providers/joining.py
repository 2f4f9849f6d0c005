"""What a provider passes to the `miniserve worker` command of a new node."""

import json
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Join:
    """What a new worker needs to join the head."""

    address: str
    token: str = field(repr=False)
    lock_file: str
    """A file on the head's machine, which the head keeps locked for as long as it runs."""
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None


def resources_flag(resources: dict[str, float]) -> str:
    """The flag that makes a node offer these resources, and not the CPUs and GPUs it detects."""
    return "--resources=" + json.dumps({"CPU": 0, "GPU": 0} | resources)
