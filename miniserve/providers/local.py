"""Nodes as worker processes on the head's machine, for trying a cluster on a laptop."""

import os
import subprocess
import sys
from contextlib import suppress

import anyio
import psutil

from miniserve.config import ClusterConfig
from miniserve.providers.joining import Join, resources_flag

STOP_GRACE_S = 20.0
"""Less than the controller gives a provider, or a stuck worker would never be killed."""


class LocalProvider:
    def __init__(self, config: ClusterConfig, join: Join) -> None:
        self._config, self._join = config, join
        # This flag ends a worker with the instance. It also marks it as this instance's, so the
        # process table is the only record, and no crash can leave that wrong.
        self._mark = f"--exit-with={join.folder / 'alive'}"
        self._children: list[subprocess.Popen[bytes]] = []
        self._stopping: set[str] = set()

    async def launch(self, node_id: str, node_type: str) -> None:
        join = self._join
        flags = {"address": join.address, "node-id": node_id, "node-type": node_type}
        flags |= {"host": "127.0.0.1", "port": "0"}
        tls = {"tls-cert": join.tls_cert, "tls-key": join.tls_key, "tls-ca": join.tls_ca}
        command = [sys.executable, "-P", "-m", "miniserve", "worker", self._mark]
        command += [f"--{name}={value}" for name, value in (flags | tls).items() if value]
        command.append(resources_flag(self._config.node_types[node_type].resources))
        # A session of its own, and no pipes, so that it outlives the controller.
        child = subprocess.Popen(
            command,
            env=os.environ | {"MINISERVE_TOKEN": join.token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # `miniserve logs` has what its processes write.
            start_new_session=True,
        )
        self._children.append(child)

    async def terminate(self, node_id: str) -> None:
        self._stopping.add(node_id)
        try:
            if found := (await anyio.to_thread.run_sync(self._workers)).get(node_id):
                await _stop(found[1])
        finally:
            self._stopping.discard(node_id)

    async def list(self) -> dict[str, str]:
        self._children = [child for child in self._children if child.poll() is None]
        workers = await anyio.to_thread.run_sync(self._workers)
        return {node: kind for node, (kind, _) in workers.items() if node not in self._stopping}

    def _workers(self) -> dict[str, tuple[str, psutil.Process]]:
        marked = {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if self._mark in (command := process.cmdline()):
                    flags = dict(word.split("=", 1) for word in command if "=" in word)
                    marked[pid] = process, process.ppid(), flags
        return {
            flags["--node-id"]: (flags["--node-type"], process)
            for process, parent, flags in marked.values()
            if parent not in marked  # a worker's forks show its command line too
        }


async def _stop(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        process.terminate()
        with anyio.move_on_after(STOP_GRACE_S):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                await anyio.sleep(0.05)
        process.kill()
