"""How a node was started."""

from pydantic import Field

from miniserve.config import ClusterConfig, HTTPOptions, LoggingConfig, ProxyLocation
from miniserve.spec import HEAD_NODE, Record
from miniserve.wire.auth import Credentials


class NodeSettings(Record):
    """How a node was started. Its worker fills in the last group, and hands it to each child."""

    home: str
    cwd: str = ""
    join: tuple[str, int] | None = None
    """The head's admin address. None on the head itself."""
    node_id: str = HEAD_NODE
    node_type: str | None = None
    resources: dict[str, float] = {}
    http_options: HTTPOptions = HTTPOptions()
    proxy_location: ProxyLocation = ProxyLocation.EveryNode
    proxies: int = 1
    access_log: str | None = None
    logging_config: LoggingConfig | None = None
    admin_host: str = ""
    admin_port: int = 8265
    advertise_host: str = ""
    cluster: ClusterConfig | None = None
    rolling_update_percentage: float | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    lasting: bool = False
    """Keeps its applications for the next start."""
    detached: bool = False
    expects_app: bool = False
    """Requests wait for the first application, where they would get a 404."""
    exit_with: str | None = None

    token: str = Field(default="", repr=False)
    folder: str = ""
    """Short, private and temporary: sockets live here."""
    state_folder: str = ""

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.token, self.tls_cert, self.tls_key, self.tls_ca)

    @property
    def controller_address(self) -> str | tuple[str, int]:
        return self.join or f"{self.folder}/controller"
