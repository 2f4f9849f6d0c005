"""The options under `grpc_options`."""

from typing import Annotated

from pydantic import BeforeValidator

from miniserve.config.base import Options
from miniserve.config.custom_policy import as_import_path
from miniserve.config.fields import Float, Int, option


class gRPCOptions(Options):
    """The gRPC server of each node that has proxies. It needs the `grpc` extra."""

    place = "inside grpc_options"

    grpc_servicer_functions: list[Annotated[str, BeforeValidator(as_import_path)]] = option(
        [], "Generated functions, such as `my_pb2_grpc.add_MyServicer_to_server`."
    )
    host: str | None = option(None, "The address to listen on. If unset, that of the HTTP proxy.")
    port: Int = option(9000, "The port. With 0, a free one is chosen.", ge=0, le=65535)
    request_timeout_s: Float | None = option(None, "The time limit of a whole call.", gt=0)
    enable_reflection: bool = option(True, "Let clients such as grpcurl discover the services.")
    ssl_certfile: str | None = option(None, "A certificate chain in PEM, for TLS.")
    ssl_keyfile: str | None = option(None, "Its key, if that is in another file.")
    ssl_ca_certs: str | None = option(None, "If set, clients need a certificate from this CA.")
