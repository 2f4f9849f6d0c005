"""What a case works with: the chosen servers, and their turns."""

import contextlib

from comparison.servers import Ray, Server


class Stage(contextlib.AbstractContextManager):
    def __init__(self, servers, rounds, seconds):
        self.servers, self.rounds, self.seconds = servers, rounds, seconds
        self._ray = None

    @contextlib.contextmanager
    def serving(self, entrants, warm_up):
        """Start and warm up each of `{label: (server, app)}` that was chosen, and pause it."""
        with contextlib.ExitStack() as running:
            servers = {}
            for label, (name, app) in entrants.items():
                if name not in self.servers:
                    continue
                if name == "ray":
                    server = self._ray = self._ray or Ray()
                    server.deploy(app)
                else:
                    server = Server(name, app)
                    running.callback(server.stop)
                with server.turn():
                    server.wait_until_deployed()
                    warm_up(server)
                servers[label] = server
            yield servers

    def turns(self, servers):
        """Each round's number, label and server. The order rotates, so that none always leads."""
        labels = list(servers)
        for number in range(self.rounds):
            for label in labels:
                with servers[label].turn():
                    yield number, label, servers[label]
            labels = labels[1:] + labels[:1]

    def stop_ray(self):
        if self._ray:
            self._ray.stop()
            self._ray = None

    def __exit__(self, *error):
        self.stop_ray()
