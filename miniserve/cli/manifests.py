"""`miniserve manifests`: prints the Kubernetes objects that `providers/manifests.py` builds."""

import os
import re
import secrets
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from miniserve.exceptions import ConfigError

_KUBERNETES_QUANTITY = r"[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?"


def manifests(
    cluster: Annotated[Path, Argument(help="A --cluster file with `provider: kubernetes`.")],
    storage: Annotated[str, Option(help="The size of the head's volume.")] = "1Gi",
    storage_class: Annotated[
        str | None, Option(help="Its storage class; unset, the cluster's default.")
    ] = None,
    head_cpus: Annotated[int, Option(min=0, help="CPUs that the head offers to replicas.")] = 0,
    secret: Annotated[
        bool, Option(help="Print the Secret, with MINISERVE_TOKEN or else a new token.")
    ] = True,
) -> None:
    """Print the Kubernetes manifests of an instance.

    Example: miniserve manifests cluster.yaml | kubectl apply -f -
    """
    from miniserve.config import ClusterConfig, yaml_file
    from miniserve.providers import manifests as objects

    config = yaml_file.read_options(cluster, ClusterConfig)
    if config.provider != "kubernetes":
        text = f"provider is {config.provider!r}. Manifests need `provider: kubernetes`."
        raise yaml_file.locate(cluster, ConfigError(text, ["provider"]))
    if not re.fullmatch(_KUBERNETES_QUANTITY, storage):
        raise ConfigError(f"--storage should be a size such as 10Gi, got {storage!r}.")
    documents = objects.instance(config, {"CPU": head_cpus}, storage, storage_class)
    if secret:
        token = os.environ.get("MINISERVE_TOKEN") or secrets.token_urlsafe(32)
        documents.insert(0, objects.secret(config, token))
    print("---\n".join(map(yaml_file.dump, documents)), end="")
