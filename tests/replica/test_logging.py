"""The user's logging set-up works as under plain Python, and hides no traceback."""

import subprocess
import sys

import pytest

from tests.support.harness import wait_until

APP = """
import io, logging, logging.config, sys

log = logging.getLogger(__name__)

def set_up():
    {set_up}

def work(when):
    log.debug(f"mark debug {{when}}")
    log.info(f"mark info {{when}}")
    log.warning(f"mark warning {{when}}")

{at_import}
work("import")

@serve.deployment
class Model:
    def __init__(self):
        {in_constructor}
        work("constructor")

    def __call__(self, request):
        {in_handler}
        work("handler")
        raise LookupError("no such row")

app = Model.bind()

if __name__ == "__main__":
    work("handler")
"""
PLACES = ("at_import", "in_constructor", "in_handler")
FILE = (
    "[loggers]\\nkeys=root\\n[handlers]\\nkeys=\\n[formatters]\\nkeys=\\n[logger_root]\\nhandlers="
)


def run(instance, request, set_up="pass", place="at_import"):
    """Deploy the app and call it once. Returns its file and its replica's log."""
    name = f"app{abs(hash(request.node.name))}"
    places = dict.fromkeys(PLACES, "pass") | {place: "set_up()"}
    source = APP.format(set_up=set_up, **places)
    instance.deploy(source, "--name", name, "--route-prefix", f"/{name}", module=name)
    assert instance.get(f"/{name}").status == 500

    def read_log():
        text = instance.cli("logs", "--app", name, "--deployment", "Model").stdout
        return "LookupError: no such row" in text and text

    return instance.folder / f"{name}.py", wait_until(read_log, 10)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "set_up",
    [
        'logging.config.dictConfig({"version": 1})',
        f'logging.config.fileConfig(io.StringIO("{FILE}"))',
    ],
    ids=["dictConfig", "fileConfig"],
)
def test_tracebacks_are_logged_after_the_app_has_disabled_all_loggers(
    shared, request, set_up, place
):
    _, log = run(shared, request, set_up, place)
    assert "in __call__" in log


@pytest.mark.parametrize("set_up", ["pass", "logging.info('this calls basicConfig')"])
def test_information_is_logged_once_from_the_import_onwards(shared, request, set_up):
    _, log = run(shared, request, set_up)
    for when in ("import", "constructor", "handler"):
        assert log.count(f"mark info {when}") == 1
    assert "mark debug" not in log


@pytest.mark.parametrize(
    "set_up",
    [
        'logging.basicConfig(format="own %(message)s")',
        'logging.basicConfig(format="own %(message)s", level="DEBUG", stream=sys.stdout)',
        'log.hasHandlers() or logging.basicConfig(format="own %(message)s", level="INFO")',
    ],
)
def test_a_root_logger_that_the_app_has_set_up_logs_what_it_does_under_python(
    shared, request, set_up
):
    def handler_records(text):
        return [line.partition("own ")[2] for line in text.splitlines() if line.endswith("handler")]

    path, log = run(shared, request, set_up)
    plain = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
    assert handler_records(log) == handler_records(plain.stdout + plain.stderr) != []
