"""What a provider tells a new worker."""

import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Join:
    """What a new worker needs to find the head."""

    address: str
    token: str = field(repr=False)
    folder: Path
    """Private to the instance. The head holds a lock on `alive` in it for as long as it runs."""
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None


def resources_flag(resources: dict[str, float]) -> str:
    """A node offers what its type says, and not the CPUs and GPUs that it finds on its machine."""
    return "--resources=" + json.dumps({"CPU": 0, "GPU": 0} | resources)
