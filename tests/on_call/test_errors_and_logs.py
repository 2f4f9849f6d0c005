import json

import pytest

from tests.support.harness import wait_until

APP = """
    import logging

    async def fail_in_a_task():
        raise OSError("disk on fire")

    @serve.deployment(max_ongoing_requests=50)
    async def Raiser(request):
        kind = request.url.path.rpartition("/")[2]
        if kind == "long":
            raise ValueError("x" * 500_000 + "\\nmore" * 5000)
        if kind == "group":
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(fail_in_a_task())
        if kind == "other":
            raise ValueError("elsewhere")
        if kind == "library":
            import json
            json.loads("{")
        if kind.startswith("type"):
            raise type(kind, (Exception,), {})()
        if kind == "chatter":
            for number in range(600):
                logging.getLogger("ray.serve").warning("line %d", number)
            return "ok"
        raise ValueError(f"bad {request.headers['x-request-id']}")

    app = Raiser.bind()
"""


@pytest.fixture
def raiser(shared, request):
    """Sends requests to a new application, and returns its error groups."""
    name = request.node.name[5:35]
    shared.deploy(APP, "--name", name, "--route-prefix", f"/{name}")

    class Raiser:
        app = name

        def get(self, kind, request_id="some-id"):
            return shared.get(f"/{name}/{kind}", headers={"x-request-id": request_id})

        def groups(self):
            return shared.admin(f"/api/serve/error-groups?app={name}").json()

    yield Raiser()
    shared.cli("delete", name, "--yes")


def test_every_failure_is_counted_at_its_place(raiser):
    for number in range(400):
        raiser.get("plain", f"id-{number}")
    raiser.get("other")
    wait_until(lambda: [group["count"] for group in raiser.groups()] == [400, 1])
    many, one = raiser.groups()
    assert many["request_ids"] == [f"id-{number}" for number in range(390, 400)]
    assert many["title"] == "ValueError: bad id-399"
    assert many["place"] != one["place"]


def test_a_long_message_keeps_its_type_and_frames(raiser):
    raiser.get("long")
    (group,) = wait_until(raiser.groups)
    assert len(group["traceback"]) < 15_000
    assert 'main.py", line' in group["traceback"]
    assert "ValueError: xxx" in group["traceback"]
    assert group["title"].startswith("ValueError: xxx")


def test_an_exception_group_is_named_by_its_cause(raiser):
    raiser.get("group")
    (group,) = wait_until(raiser.groups)
    assert group["title"] == "OSError: disk on fire"
    assert group["place"].endswith("in fail_in_a_task")


def test_an_error_inside_a_library_is_placed_at_the_users_line(raiser):
    raiser.get("library")
    (group,) = wait_until(raiser.groups)
    assert group["type"] == "JSONDecodeError"
    assert group["place"].startswith("main.py:")


def test_a_noisy_app_does_not_push_out_another(shared, raiser):
    shared.deploy(APP, "--name", "quiet", "--route-prefix", "/quiet")
    shared.get("/quiet/other")
    for number in range(100):
        raiser.get(f"type{number}")
    wait_until(lambda: any(group["type"] == "type99" for group in raiser.groups()))
    assert len(raiser.groups()) == 20
    assert len(shared.admin("/api/serve/error-groups?app=quiet").json()) == 1

    shared.cli("delete", "quiet", "--yes")
    wait_until(lambda: "quiet" not in shared.admin("/api/serve/error-groups").text)


def test_a_request_is_found_behind_many_later_lines(shared, raiser):
    raiser.get("plain", "wanted")
    raiser.get("plain", "wanted-not")
    raiser.get("chatter")
    wait_until(lambda: "line 599" in shared.cli("logs", raiser.app).stdout)
    assert "wanted" not in shared.cli("logs", raiser.app).stdout

    found = shared.cli("logs", "--request", "wanted").stdout
    assert "Traceback" in found
    assert "ValueError: bad wanted" in found
    assert "wanted-not" not in found
    chatter = shared.cli("logs", raiser.app, "--request", "some-id", "--json").stdout
    assert len(json.loads(chatter)) == 600
