"""`miniserve run`, from the first request to the last process."""

import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import psutil
import pytest

from tests.support.harness import FREE_PORTS, ROOT, is_alive, is_linked, stays, wait_until

GATED = """
    @serve.deployment(num_replicas=2, max_ongoing_requests=1)
    class Slow:
        async def __call__(self):
            record("began")
            await gate("answer")
            return "done"

        def __del__(self):
            record("destroyed")

    app = Slow.bind()
"""


def test_the_hello_example_answers_and_explains_its_scaling(instance):
    instance.run(ROOT / "examples/hello.py")
    assert instance.get("/?name=Ada").json() == {"text": "Hello, Ada"}
    wait_until(lambda: "0 → 1: 1 in flight" in instance.launcher.output())
    assert f"curl {instance.url}/" in instance.launcher.output()


def test_sync_async_and_function_deployments_compose(instance):
    instance.serve("""
        @serve.deployment
        def double(number):
            return 2 * number

        @serve.deployment
        class Adder:
            def __init__(self, amount):
                self.amount = amount

            def add(self, number):
                return number + self.amount

        @serve.deployment
        class Front:
            def __init__(self, steps):
                self.steps = steps

            async def __call__(self, request):
                doubled = self.steps["double"].remote(await request.json())
                return [await adder.add.remote(doubled) for adder in self.steps["adders"]]

        app = Front.bind({"double": double.bind(), "adders": [Adder.bind(1), Adder.bind(2)]})
    """)
    assert instance.post("/", 20).json() == [41, 42]
    assert list(instance.app()["deployments"]) == ["double", "Adder", "Adder_1", "Front"]


def test_a_handlers_exception_is_a_500_whose_traceback_goes_only_to_the_log(instance):
    instance.serve("""
        @serve.deployment
        def app_function(request):
            if "fail" in request.query_params:
                raise KeyError("top secret")
            return os.getpid()

        app = app_function.bind()
    """)
    pid, failed = instance.get().json(), instance.get("/?fail")
    assert (failed.status, failed.text) == (500, "Internal Server Error")
    wait_until(lambda: "KeyError: 'top secret'" in instance.launcher.output())
    assert failed.headers["x-request-id"] in instance.launcher.output()
    assert "miniserve/replica" not in instance.launcher.output()
    assert instance.get().json() == pid


BROKEN = {
    "missing module": (None, 2, "there is no module 'main'"),
    "failing import": ("import no_such_library", 1, "No module named 'no_such_library'"),
    "syntax error": ("def broken(:", 1, "SyntaxError"),
    "missing attribute": ("apq = serve.deployment(lambda: 1).bind()", 2, "Did you mean 'apq'?"),
    "not an app": ("app = 42", 2, "main:app is not an application"),
    "not bound": ("@serve.deployment\nclass app: ...", 2, "app.bind()"),
    "unknown option": ("serve.deployment(num_replica=2)", 2, "Did you mean 'num_replicas'?"),
    "out of range": ("serve.deployment(max_ongoing_requests=0)", 2, "max_ongoing_requests"),
    "exits": ("os._exit(3)", 1, "exited with code 3"),
    "serves on import": ("serve.run(serve.deployment(lambda: 1).bind())", 2, "__main__"),
    "raising constructor": (
        "@serve.deployment\nclass A:\n  def __init__(self): raise OSError('no weights')\n"
        "app = A.bind()",
        1,
        "OSError: no weights",
    ),
}


@pytest.mark.parametrize(("source", "code", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_app_ends_run_with_its_cause_and_leaves_nothing(instance, source, code, cause):
    if source:
        instance.write("main.py", source)
    said = instance.cli("run", "main:app", *FREE_PORTS, code=code).stderr
    assert cause in said
    assert all("main.py" in line for line in said.splitlines() if line.startswith('  File "'))
    wait_until(lambda: not processes_of(instance), 5)


def processes_of(instance):
    found = psutil.process_iter(["environ", "status"])
    homes = {one.pid: (one.info["environ"] or {}).get("MINISERVE_HOME") for one in found}
    return [pid for pid, home in homes.items() if home == str(instance.home) and is_alive(pid)]


@pytest.mark.parametrize("flag", ["--port", "--admin-port"])
def test_a_port_in_use_is_named(instance, flag):
    instance.write("main.py", GATED)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        said = instance.cli("run", "main:app", *FREE_PORTS, flag, port, code=1).stderr
    assert f"port {port} on 127.0.0.1 is already in use. Choose another with {flag}" in said
    wait_until(lambda: not processes_of(instance), 5)


@pytest.mark.parametrize("extra", ["", "look_back_period_s=30"])
def test_one_request_starts_one_replica_which_stops_once(instance, extra):
    instance.serve(f"""
        delays = dict(upscale_delay_s=1, downscale_delay_s=1, {extra})
        scaling = dict(min_replicas=0, max_replicas=10, **delays)

        @serve.deployment(autoscaling_config=scaling)
        class Sleeper:
            def __init__(self):
                record("started")

            def __call__(self):
                time.sleep(1)

            def __del__(self):
                record("stopped")

        app = Sleeper.bind()
    """)
    assert instance.get().status == 200
    wait_until(lambda: instance.records("stopped"), 5)
    stays(lambda: len(instance.records("started")) == len(instance.records("stopped")) == 1, 3)
    assert [event["new"] for event in instance.events() if event["kind"] == "scale"] == [1, 0]


def test_going_from_four_replicas_to_two_stops_the_newest_and_fails_no_request(instance):
    instance.serve("""
        @serve.deployment
        async def work():
            await asyncio.sleep(0.05)

        app = work.bind()
    """)
    by_age = instance.pids()
    for count in (2, 3, 4):
        instance.cli("scale", "work", count)
        by_age += set(instance.pids()) - set(by_age)
    with instance.traffic(16) as traffic:
        traffic.wait_for_more(30)
        instance.cli("scale", "work", 2)
        wait_until(lambda: not any(map(is_alive, by_age[2:])))
        traffic.wait_for_more(30)
    assert instance.pids() == by_age[:2]
    assert not traffic.failures


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_drains_running_and_queued_requests_and_exits(instance, number):
    instance.serve(GATED)
    pids = instance.processes()
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(instance.get) for _ in range(4)]
        wait_until(lambda: instance.deployment()["queued"] == 2)
        instance.launcher.send_signal(number)
        wait_until(lambda: instance.get("/-/healthz").status == 503)
        instance.open_gate("answer")
        assert [reply.result().text for reply in replies] == ["done"] * 4
    assert instance.launcher.wait(30) == 0
    assert len(instance.records("destroyed")) == 2
    assert not any(map(is_alive, pids))


def test_a_second_ctrl_c_stops_at_once(instance):
    instance.serve(GATED)
    pids = instance.processes()
    with socket.create_connection(("127.0.0.1", instance.port)) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        wait_until(lambda: instance.records("began"))
        instance.launcher.send_signal(signal.SIGINT)
        wait_until(lambda: instance.get("/-/healthz").status == 503)
        instance.launcher.send_signal(signal.SIGINT)
        wait_until(lambda: not any(map(is_alive, pids)), 10)


@pytest.mark.parametrize("victim", [0, 1], ids=["launcher", "worker"])
def test_a_killed_launcher_or_worker_leaves_no_process_and_frees_the_port(instance, victim):
    instance.serve("""
        import subprocess

        @serve.deployment(num_replicas=2)
        class Parent:
            def __init__(self):
                subprocess.Popen(["sleep", "100"])

            def __call__(self):
                return "up"

        app = Parent.bind()
    """)
    pids, port = instance.processes(), instance.port
    assert len(pids) == 9  # Launcher, worker, fork server, controller, proxy, and two and two.
    os.kill(pids[victim], signal.SIGKILL)
    wait_until(lambda: not any(map(is_alive, pids)), 5)
    assert instance.run("main:app", "--port", port).get().text == "up"


def test_run_joins_a_running_instance_and_removes_only_its_own_app(started):
    source = """
        @serve.deployment
        def speak():
            print("spoken")
            return "hi"

        app = speak.bind()
    """
    started.deploy(source, "--name", "stays", "--route-prefix", "/stays")
    guest = started.spawn("run", "main:app", "--name", "guest")
    wait_until(lambda: "Serving guest" in guest.output())
    assert started.get().text == "hi"
    wait_until(lambda: "spoken" in guest.output())
    guest.send_signal(signal.SIGINT)
    assert guest.wait(30) == 0
    assert list(started.status()["applications"]) == ["stays"]


def test_a_script_serves_its_own_main_and_takes_the_instance_with_it(instance):
    ended = instance.script("""
        import urllib.request
        from miniserve.instance.client import Client

        @serve.deployment(num_replicas=2)
        class Greeter:
            def __init__(self, greeting):
                self.greeting = greeting

            def __call__(self):
                return self.greeting

        assert serve.status().applications == {}
        serve.start(http_options={"port": 0})
        handle = serve.run(Greeter.bind("one"))
        print(handle.remote().result())
        serve.run(Greeter.bind("two"))
        port = Client.require().status()["http_options"]["port"]
        print(handle.remote().result(), urllib.request.urlopen(f"http://127.0.0.1:{port}").read())
        app = serve.status().applications["default"]
        print(app.status, app.deployments["Greeter"].replica_states["RUNNING"])
        serve.delete("default")
        print(serve.status().applications)
        serve.shutdown()
        serve.start(http_options={"port": 0})
        print(serve.run(Greeter.bind("three")).remote().result())
    """)
    assert ended.stdout.splitlines() == ["one", "two b'two'", "RUNNING 2", "{}", "three"]
    assert ended.stderr == ""
    wait_until(lambda: not processes_of(instance), 5)


def test_a_guest_that_is_interrupted_during_its_import_deploys_nothing(started):
    started.write("main.py", 'record("importing")\nwait_for_gate("import")\n' + dedent(GATED))
    guest = started.spawn("run", "main:app")
    wait_until(lambda: started.records("importing"))
    guest.send_signal(signal.SIGINT)
    guest.wait(30)
    started.open_gate("import")
    started.cli("deploy", "main:app", "--name", "later", "--route-prefix", "/later")
    assert list(started.status()["applications"]) == ["later"]


def test_a_guest_leaves_with_its_terminal_and_changes_no_option_of_the_instance(instance):
    instance.start("--request-timeout", 30)
    instance.write("main.py", GATED)
    instance.write("serve.yaml", "{http_options: {request_timeout_s: 7}, applications: []}")
    instance.cli("deploy", "serve.yaml")
    guest = instance.spawn("run", "main:app", "--port", 1)
    wait_until(lambda: "Serving default" in guest.output())
    guest.send_signal(signal.SIGHUP)
    assert guest.wait(30) == 0
    assert instance.status()["applications"] == {}

    controller = instance.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGKILL)
    wait_until(lambda: not is_alive(controller))
    assert instance.status()["http_options"]["request_timeout_s"] == 7


def test_a_request_that_comes_during_the_import_waits_but_not_past_its_timeout(instance):
    instance.write("main.py", 'record("importing")\nwait_for_gate("import")\n' + dedent(GATED))
    instance.spawn("run", "main:app", *FREE_PORTS)
    wait_until(lambda: instance.records("importing") and (instance.home / "instance.json").exists())
    instance.port = instance.status()["http_options"]["port"]
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(instance.get)
        assert instance.get(headers={"x-request-timeout-seconds": "0.1"}).status == 408
        instance.open_gate("import")
        instance.open_gate("answer")
        assert patient.result().text == "done"


def test_a_remote_handle_follows_a_new_instance_that_reuses_its_replica_ids(instance):
    instance.serve("app = serve.deployment(lambda: os.getpid(), name='Pid').bind()")
    script = instance.write(
        ".scripts/caller.py",
        """
        HERE = HERE.parent
        handle = serve.get_app_handle("default")
        record("pids", handle.remote().result())
        wait_for_gate("again")
        record("pids", handle.remote().result(timeout_s=30))
        """,
    )
    admin_port, pids, first = instance.admin_port, instance.processes(), instance.pids()
    env = {"MINISERVE_ADDRESS": f"127.0.0.1:{admin_port}"}
    caller = instance.spawn(script, program=[sys.executable], env=env)
    wait_until(lambda: instance.records("pids"))
    caller.send_signal(signal.SIGSTOP)  # So that it sees no route between the two replicas.
    instance.launcher.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    instance.run("main:app", "--admin-port", admin_port)
    caller.send_signal(signal.SIGCONT)
    wait_until(lambda: is_linked(caller.pid, instance.pids()[0]))
    instance.open_gate("again")
    assert caller.wait(60) == 0, caller.output()
    assert list(map(int, instance.records("pids"))) == first + instance.pids()
