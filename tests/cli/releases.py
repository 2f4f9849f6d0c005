"""An application whose versions differ in their answer, for the tests of canaries and checks."""

import json

SOURCE = """
    @serve.deployment(rollback_window_s={window_s})
    class Model:
        def __call__(self, request):
            answer = {answer!r}
            if answer is None:
                raise RuntimeError("no answer")
            return answer

    app = Model.bind()
"""
# With a share of 50%, the chance that one version gets all of these is 2 in a trillion.
SAMPLE_SIZE = 40


class App:
    """It is served at /NAME, and has a folder of its own, so other apps are not in its version."""

    def __init__(self, instance, name):
        self.instance = instance
        self.name = name
        self.cli = instance.cli
        self.folder = instance.folder / name
        where = ["--app-dir", name, "--name", name, "--route-prefix", f"/{name}"]
        self.deploy_arguments = ["deploy", "main:app", *where]

    def write(self, answer, window_s=60):
        """A version whose `answer` is None fails every request."""
        self.instance.write(f"{self.name}/main.py", SOURCE.format(answer=answer, window_s=window_s))

    def deploy(self, answer, *flags, window_s=60, code=0):
        self.write(answer, window_s)
        return self.cli(*self.deploy_arguments, *flags, code=code)

    def entry(self, **options):
        """The application's entry in a config."""
        return {
            "name": self.name,
            "route_prefix": f"/{self.name}",
            "import_path": "main:app",
            "runtime_env": {"working_dir": str(self.folder)},
            **options,
        }

    def write_config(self, entries):
        return self.instance.write(f"{self.name}.json", json.dumps({"applications": entries}))

    def answers(self):
        return {self.instance.get(f"/{self.name}").text for _ in range(SAMPLE_SIZE)}

    @property
    def status(self):
        return self.instance.app(self.name)

    @property
    def outcome(self):
        """That of the latest deploy."""
        return self.status["deploys"][-1]["outcome"]
