import itertools
import json
import textwrap

import pytest

from tests.support.harness import wait_until

_NUMBERS = itertools.count(1)

MODEL = """
@serve.deployment(**{options!r})
class Model:
    def __init__(self):
        record("{name}-starts", "{version}")
{constructor}

    def __call__(self):
        return "{version}"
{methods}

app = Model.bind()
"""


class App:
    """An application in the shared instance. Its name is also its module and its prefix."""

    def __init__(self, instance):
        self.instance = instance
        self.name = f"app{next(_NUMBERS)}"

    def write(self, source):
        self.instance.write(f"{self.name}.py", source.replace("APP", self.name))

    def write_model(self, version, constructor="", methods="", **options):
        """A deployment that answers with `version`, and records it as it starts."""
        constructor = textwrap.indent(textwrap.dedent(constructor), " " * 8)
        methods = textwrap.indent(textwrap.dedent(methods), " " * 4)
        parts = {"constructor": constructor, "methods": methods, "options": options}
        self.write(MODEL.format(name=self.name, version=version, **parts))

    @property
    def deploy_command(self):
        return "deploy", f"{self.name}:app", "--name", self.name, "--route-prefix", f"/{self.name}"

    def deploy(self, *flags, code=0):
        return self.instance.cli(*self.deploy_command, *flags, code=code)

    def deploy_model(self, version, *flags, code=0, **how):
        self.write_model(version, **how)
        return self.deploy(*flags, code=code)

    def deploy_file(self, *flags, code=0, **entry):
        """Deploy it from a config file, which leaves its code as it is."""
        own = {"name": self.name, "route_prefix": f"/{self.name}", "import_path": self.name}
        file = self.instance.write(f"{self.name}.json", json.dumps({"applications": [own | entry]}))
        return self.instance.cli("deploy", file, *flags, code=code)

    def status(self):
        return self.instance.app(self.name)

    def deployment(self, name=None):
        return self.instance.deployment(name, self.name)

    def replicas(self, state="RUNNING"):
        return self.instance.replicas(app=self.name, state=state)

    def pids(self, name=None):
        return self.instance.pids(name, self.name)

    def outcomes(self):
        return [deploy["outcome"] for deploy in self.status()["deploys"]]

    def records(self, name):
        return self.instance.records(f"{self.name}-{name}")

    def open_gate(self, gate):
        self.instance.open_gate(f"{self.name}-{gate}")

    def answer(self):
        reply = self.instance.get(f"/{self.name}")
        assert reply.status == 200, reply.text
        return reply.text

    def traffic(self, clients=2):
        return self.instance.traffic(clients, f"/{self.name}", pause_s=0.02)

    def wait_until_running(self):
        wait_until(lambda: self.status()["status"] == "RUNNING")


@pytest.fixture
def new_app(shared):
    yield lambda: App(shared)
    for name in shared.status()["applications"]:
        shared.admin(f"/api/serve/applications/{name}", "DELETE")
    wait_until(lambda: not shared.status()["applications"])


@pytest.fixture
def app(new_app):
    return new_app()
