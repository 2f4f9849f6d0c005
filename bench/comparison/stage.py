"""What a case works with: the chosen servers, and their turns."""

import contextlib
import sys

from comparison import BenchError
from comparison.servers import RAYS, Ray, Server


class Stage(contextlib.AbstractContextManager):
    def __init__(self, servers, rounds, seconds):
        self.servers, self.rounds, self.seconds = servers, rounds, seconds
        self.failures = []
        self._rays = {}

    def compete(self, entrants, warm_up, turn, repeat=1):
        """Run those of `{label: (server, app)}` that were chosen. One that fails drops out.

        `turn(server, round)` yields (row, value), or (row, value, label) for a figure to go beside.
        `repeat` multiplies the rounds, for a case whose turns are short and differ widely.
        """
        with contextlib.ExitStack() as running:
            servers = {}
            for label, (name, app) in entrants.items():
                if name in self.servers:
                    with self._running(server := self._start(name, app, running)):
                        server.wait_until_deployed()
                        warm_up(server)
                        servers[label] = server
            for number in range(repeat * self.rounds):
                for label in list(servers):
                    with self._running(server := servers.pop(label)):
                        for row, value, *other in turn(server, number):
                            yield row, other[0] if other else label, value
                        servers[label] = server
                for first in list(servers)[:1]:  # So that none always leads.
                    servers[first] = servers.pop(first)

    def _start(self, name, app, running):
        if name in RAYS:
            server = self._rays[name] = self._rays.get(name) or Ray(name)
            server.deploy(app)
        else:
            server = Server(name, app)
            running.callback(server.stop)
        return server

    @contextlib.contextmanager
    def _running(self, server):
        """It is paused outside this block, since some servers use much of a core while idle."""
        server.resume()
        try:
            yield
        except BenchError as error:
            self.fail(error)
            if server.name in RAYS:
                self._rays.pop(server.name).stop()
        finally:
            server.pause()

    def fail(self, error):
        print(error, file=sys.stderr)
        self.failures.append(str(error))

    def __exit__(self, *error):
        for server in self._rays.values():
            server.stop()
