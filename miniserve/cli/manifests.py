"""`miniserve manifests`: prints the Kubernetes objects that `providers/manifests.py` builds."""

import os
import re
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from miniserve.cli.inputs import flags
from miniserve.exceptions import ConfigError

if TYPE_CHECKING:
    from miniserve.config import ClusterConfig

_KUBERNETES_QUANTITY = r"[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?"
_DEFAULT_CLUSTER = {
    "provider": "kubernetes",
    "node_types": {"default": {"resources": {"CPU": 1}, "max_nodes": 10}},
}


def manifests(
    cluster: Annotated[
        Path | None,
        Argument(help="A --cluster file with `provider: kubernetes`. Default: ten one-CPU pods."),
    ] = None,
    config: Annotated[
        Path | None,
        Option("--config", metavar="FILE", help="Applications to serve, with code from the image."),
    ] = None,
    image: Annotated[str | None, Option(help="In place of the cluster file's.")] = None,
    namespace: Annotated[str | None, Option(help="In place of the cluster file's.")] = None,
    storage: Annotated[str, Option(help="The size of the head's volume.")] = "20Gi",
    storage_class: Annotated[
        str | None, Option(help="Its storage class; unset, the cluster's default.")
    ] = None,
    head_cpus: Annotated[int, Option(min=0, help="CPUs that the head offers to replicas.")] = 0,
    secret: Annotated[
        bool, Option(help="Print the Secret, with MINISERVE_TOKEN or else a new token.")
    ] = True,
    existing_secret: Annotated[
        str | None, Option(metavar="NAME", help="Use this Secret's key `token`, and print none.")
    ] = None,
) -> None:
    """Print the Kubernetes manifests of an instance.

    Example: miniserve manifests cluster.yaml --config serve.yaml | kubectl apply -f -
    """
    from miniserve.config import yaml_file
    from miniserve.providers import manifests as objects

    if cluster is None and config is None:
        raise ConfigError("give a cluster file, or --config with a config file, or both.")
    if not re.fullmatch(_KUBERNETES_QUANTITY, storage):
        raise ConfigError(f"--storage should be a size such as 10Gi, got {storage!r}.")
    overrides = flags.without_none(image=image, namespace=namespace, secret_name=existing_secret)
    cluster_config = _read_cluster(cluster, overrides)
    head = objects.Head({"CPU": head_cpus}, storage, storage_class)
    if config is not None:
        text, grpc_port = _read_config(config)
        head = head._replace(config_file=text, grpc_port=grpc_port)

    token = os.environ.get("MINISERVE_TOKEN")
    prints_secret = secret and cluster_config.secret_name is None
    if prints_secret and not token and config is not None:
        head = head._replace(makes_token=True)  # A random token here would differ at each run.
    documents = objects.instance(cluster_config, head)
    if head.makes_token:
        documents.insert(0, objects.empty_secret(cluster_config))
    elif prints_secret:
        documents.insert(0, objects.secret(cluster_config, token or secrets.token_urlsafe(32)))
    print("---\n".join(map(yaml_file.dump, documents)), end="")


def _read_cluster(path: Path | None, overrides: dict[str, Any]) -> "ClusterConfig":
    from miniserve.config import ClusterConfig, yaml_file

    if path is None:
        return ClusterConfig.parse(_DEFAULT_CLUSTER | overrides)
    config = yaml_file.read_options(path, ClusterConfig)
    if config.provider != "kubernetes":
        text = f"provider is {config.provider!r}. Manifests need `provider: kubernetes`."
        raise yaml_file.locate(path, ConfigError(text, ["provider"]))
    return ClusterConfig.parse(config.model_dump() | overrides)


def _read_config(path: Path) -> tuple[str, int | None]:
    """Return the text of the config file for the head's pod, and its port for gRPC."""
    from miniserve.config import ProxyLocation, ServeConfig, yaml_file

    config = yaml_file.read_options(path, ServeConfig)
    if config.proxy_location != ProxyLocation.EveryNode:
        text = "on Kubernetes every pod runs a proxy, so leave out proxy_location."
        raise yaml_file.locate(path, ConfigError(text, ["proxy_location"]))
    if config.http_options.ssl_certfile:
        text = "the manifests serve plain HTTP. Have your Ingress or Gateway end TLS."
        raise yaml_file.locate(path, ConfigError(text, ["http_options", "ssl_certfile"]))
    # The manifests decide where the proxies listen.
    addresses = {"http_options": {"host", "port"}, "grpc_options": {"host"}}
    text = yaml_file.dump(config.model_dump(mode="json", exclude=addresses))
    if config.grpc_options is None:
        return text, None
    if config.grpc_options.port == 0:
        text = "a Service needs a fixed port for gRPC."
        raise yaml_file.locate(path, ConfigError(text, ["grpc_options", "port"]))
    return text, config.grpc_options.port
