"""The settings of one node, which every process on that node receives."""

from pydantic import Field

from miniserve.config import ClusterConfig, HTTPOptions, LoggingConfig, ProxyLocation, TracingConfig
from miniserve.instance.launch_protocol import HANG_TIMEOUT_S
from miniserve.spec import HEAD_NODE, Record
from miniserve.wire.auth import Credentials
from miniserve.wire.messages import DRAIN_TIMEOUT_S


class NodeSettings(Record):
    """How a node was started.

    The launcher chooses these. The worker fills in the last group, replaces a port of 0 with the
    port that it bound, and hands the result to each child.
    """

    home: str
    cwd: str = ""
    """The launcher's working folder."""
    join: tuple[str, int] | None = None
    """The head's admin address. None on the head itself."""
    node_id: str = HEAD_NODE
    node_type: str | None = None
    resources: dict[str, float] = {}
    """The node's capacity. The worker adds what it detects on the machine."""
    http_options: HTTPOptions = HTTPOptions()
    proxy_location: ProxyLocation = ProxyLocation.EveryNode
    proxies: int = 1
    access_log: str | None = None
    access_log_inner: bool = False
    """Whether the access log also has a line for each handle call and batch of a request."""
    tracing_config: TracingConfig | None = None
    """The head's. Any other node gets it as it joins."""
    logging_config: LoggingConfig | None = None
    admin_host: str = ""
    """Where this node's replicas listen for links, and on the head also the admin port."""
    admin_port: int = 8265
    advertise_host: str = ""
    """Where other nodes reach this node's replicas, if that differs from `admin_host`."""
    cluster: ClusterConfig | None = None
    rolling_update_percentage: float | None = None
    """The default for deployments that set none."""
    config_file: str | None = None
    """A config file that the controller serves, and whose changes it applies."""
    config_folders: list[str] = []
    """Where that file's modules and the exporter of spans are looked for, in order."""
    hang_timeout_s: float = HANG_TIMEOUT_S
    """A process of this node that does not answer for this long counts as hung."""
    drain_timeout_s: float = DRAIN_TIMEOUT_S
    """The time in which this node should have drained, once it is told to end."""
    node_grace_s: float = 20
    """How long the controller keeps the replicas of a silent node, in case it returns."""
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None
    lasting: bool = False
    """Whether the store and the logs are kept in the home for the next start."""
    detached: bool = False
    """Whether the node outlives its launcher."""
    expects_app: bool = False
    """Whether requests wait for the first application, instead of getting a 404."""
    exit_with: str | None = None
    """A lock file. The node ends at once when no process holds the lock."""

    token: str = Field(default="", repr=False)
    folder: str = ""
    """The node's private temporary folder. Its path is short enough to hold Unix sockets."""
    state_folder: str = ""
    """Holds the store and the logs: `home` if the node is `lasting`, and otherwise `folder`."""

    @property
    def is_head(self) -> bool:
        return self.join is None

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.token, self.tls_cert, self.tls_key, self.tls_ca)

    @property
    def controller_address(self) -> str | tuple[str, int]:
        """Where the processes of this node reach the controller."""
        return self.join or self.controller_socket

    # The files in `folder`.

    @property
    def controller_socket(self) -> str:
        return f"{self.folder}/controller"

    def replica_socket(self, pid: int) -> str:
        return f"{self.folder}/{pid}"

    def stacks_socket(self, pid: int) -> str:
        """This and the next are explained in `replica/stack_server.py`."""
        return f"{self.folder}/{pid}.stacks"

    def stacks_dump_file(self, pid: int) -> str:
        return f"{self.folder}/{pid}.dump"

    @property
    def lock_file(self) -> str:
        """The worker holds a lock on this file for as long as it runs."""
        return f"{self.folder}/alive"

    @property
    def routes_folder(self) -> str:
        return f"{self.folder}/routes"

    @property
    def blobs_folder(self) -> str:
        return f"{self.folder}/code"
