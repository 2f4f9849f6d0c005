"""Nodes as worker processes on the head's machine, for trying a cluster on a laptop."""

import os
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

import anyio
import psutil

from miniserve.config import ClusterConfig
from miniserve.providers.joining import Join, resources_flag
from miniserve.providers.listing import ListedNode

STOP_GRACE_S = 20.0
"""Shorter than the controller's timeout for a provider, or a stuck node would never be killed."""
_POLL_S = 0.05


class _LocalNode(NamedTuple):
    """A running `miniserve worker` command."""

    node_id: str
    node_type: str
    process: psutil.Process
    parent_pid: int


class LocalProvider:
    """Runs `miniserve worker` for each node, and finds those nodes again in the process table."""

    def __init__(self, config: ClusterConfig, join: Join) -> None:
        self._config = config
        self._join = join
        # This flag ends a node when the head ends. It also marks the node as this instance's, so
        # the process table is the only record, and no crash can leave that record wrong.
        self._exit_with_flag = f"--exit-with={join.lock_file}"
        self._children: list[subprocess.Popen[bytes]] = []
        """Kept only so that they are reaped after they exit."""
        self._stopping: set[str] = set()

    async def launch(self, node_id: str, node_type: str) -> None:
        # With a session of its own and no pipes, the node outlives a controller that restarts.
        child = subprocess.Popen(
            self._worker_command(node_id, node_type),
            env=os.environ | {"MINISERVE_TOKEN": self._join.token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # `miniserve logs` shows what the node's processes write.
            start_new_session=True,
        )
        self._children.append(child)

    def _worker_command(self, node_id: str, node_type: str) -> list[str]:
        flags = {
            "address": self._join.address,
            "node-id": node_id,
            "node-type": node_type,
            "host": "127.0.0.1",
            "port": "0",
            "tls-cert": self._join.tls_cert,
            "tls-key": self._join.tls_key,
            "tls-ca": self._join.tls_ca,
        }
        command = [sys.executable, "-P", "-m", "miniserve", "worker", self._exit_with_flag]
        command += [f"--{name}={value}" for name, value in flags.items() if value]
        command.append(resources_flag(self._config.node_types[node_type].resources))
        return command

    async def terminate(self, node_id: str) -> None:
        self._stopping.add(node_id)
        try:
            nodes = await anyio.to_thread.run_sync(self._find_nodes)
            if node_id in nodes:
                await _stop(nodes[node_id].process)
        finally:
            self._stopping.discard(node_id)

    async def list(self) -> dict[str, ListedNode]:
        self._children = [child for child in self._children if child.poll() is None]
        nodes = await anyio.to_thread.run_sync(self._find_nodes)
        return {
            node_id: ListedNode(node.node_type)
            for node_id, node in nodes.items()
            if node_id not in self._stopping
        }

    def _find_nodes(self) -> dict[str, _LocalNode]:
        """Scan the process table for this instance's nodes, and return them by id."""
        by_pid: dict[int, _LocalNode] = {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                command = process.cmdline()
                if self._exit_with_flag in command:
                    flags = dict(word.split("=", 1) for word in command if "=" in word)
                    by_pid[pid] = _LocalNode(
                        flags["--node-id"], flags["--node-type"], process, process.ppid()
                    )
        # A fork shows the command line of its parent, and is not a node of its own.
        return {node.node_id: node for node in by_pid.values() if node.parent_pid not in by_pid}


async def _stop(process: psutil.Process) -> None:
    """Ask a node to drain, and kill it if it has not ended within STOP_GRACE_S."""
    with suppress(psutil.NoSuchProcess):
        process.terminate()
        with anyio.move_on_after(STOP_GRACE_S):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                await anyio.sleep(_POLL_S)
        process.kill()
