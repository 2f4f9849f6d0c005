"""An exception in the controller stays with the application that caused it."""

import asyncio

import pytest

from miniserve.config import ClusterConfig
from miniserve.controller.admin import status
from miniserve.controller.admin.prometheus import Prometheus
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.node_scaler import NodeScalerDriver
from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.controller.rollout.application import Application
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.controller.traffic import Traffic
from miniserve.exceptions import ConfigError
from miniserve.policy.node_scaling import NodeActions, NodeScaler
from miniserve.wire import messages
from tests.support.harness import wait_until
from tests.support.world import WINDOW_S, World, deployment

ONE_CPU = {"ray_actor_options": {"num_cpus": 1}}


@pytest.fixture
def world():
    """`good` serves on the head, and `bad` on node b."""
    world = World([("good", "Model"), ("bad", "Model")], head={"CPU": 1}, b={"CPU": 3})
    world.allows_exceptions = True
    for name in ("good", "bad"):
        world.deploy(deployment(**ONE_CPU), app=name)
        world.settle()
    return world


@pytest.fixture
def inject(monkeypatch):
    def inject(owner, name, when):
        original = getattr(owner, name)

        def raising(*arguments, **keywords):
            if when(*arguments):
                raise RuntimeError("injected")
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, raising)

    return inject


def is_bad(*arguments):
    """Whether any argument is a part of the application `bad`."""
    return any(
        getattr(one, "app", None) == "bad"
        or getattr(one, "name", None) == "bad"
        or getattr(one, "key", ())[:1] == ("bad",)
        for one in arguments
    )


def is_faulty(record):
    return record.spec.source.args["code"] == "faulty"


def tracebacks(world):
    return [one.app for one in world.controller.cluster.events if "Traceback" in one.message]


def app_status(world, name):
    return status.instance_status(world.controller)["applications"][name]


def assert_released(world):
    assert [process.start.app for _, process in world.processes()] == ["good"]
    assert not world.router.members(("bad", "Model"))
    stored = world.store.load(Replica) + world.store.load(DeploymentRecord)
    assert {record.app for record in stored} == {"good"}
    if node := world.controller.cluster.nodes.get("b"):
        assert node.capacity.free == {"CPU": 3}
        assert not node.orphans


def nothing(world):
    pass


def crash_replica(world):
    worker = world.workers["b"]
    worker.end(*worker.processes.values(), "The process was killed by signal 9.")


def send_traffic(world):
    world.router.in_flight["bad", "Model"] = 1


def lose_router(world):
    world.hang_up(world.router)


def lose_node(world):
    world.settings.node_grace_s = 0
    world.remove(world.workers["b"])


def drain_node(world):
    world.workers["b"].send(messages.NodeLeaving())


def start_pass(world):
    world.controller.cluster.is_dirty = True


def read_status(world):
    assert app_status(world, "bad").keys() == app_status(world, "good").keys()


def read_metrics(world):
    page = asyncio.run(Prometheus(world.controller).metrics())
    assert b'application="good"' in page.body


def scale_nodes(world):
    types = {"worker": {"resources": {"CPU": 1}, "max_nodes": 1}}
    config = ClusterConfig.parse({"provider": "local", "node_types": types})
    NodeScalerDriver(config, world.controller, None)._decide()


@pytest.mark.parametrize(
    ("owner", "name", "trigger"),
    [
        (Deployment, "__init__", World.restart_controller),
        (ReplicaSet, "add", World.restart_controller),
        (Application, "reconcile", start_pass),
        (Deployment, "reconcile", start_pass),
        (Deployment, "autoscale", nothing),
        (Deployment, "handle_report", crash_replica),
        (ReplicaSet, "on_exit", crash_replica),
        (Traffic, "add", send_traffic),
        (Traffic, "forget", lose_router),
        (Deployment, "handle_exit", lose_node),
        (ReplicaSet, "on_exit", lose_node),
        (ReplicaSet, "stop", drain_node),
        (NodeScalerDriver, "_demand", scale_nodes),
    ],
)
def test_an_exception_fails_only_its_application(world, inject, monkeypatch, owner, name, trigger):
    serving = world.router.members(("good", "Model"))
    traffic = world.find(app="bad").traffic
    inject(owner, name, lambda *given: is_bad(*given) or given[0] is traffic)
    trigger(world)
    world.run(10)
    shown = app_status(world, "bad")
    assert shown["status"] == "DEPLOY_FAILED"
    assert "RuntimeError: injected" in shown["message"]
    assert tracebacks(world) == ["bad"]
    assert_released(world)

    world.restart_controller()
    world.run(10)
    assert world.phase("bad") == "failed"
    assert world.router.members(("good", "Model")) == serving

    monkeypatch.undo()
    world.deploy(deployment(), app="bad")
    world.settle()
    assert world.phase("bad") == "running"


@pytest.mark.parametrize("is_updating", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "read"),
    [(status, "_app_details", read_status), (Prometheus, "_samples", read_metrics)],
)
def test_an_exception_in_a_view_is_reported_once_and_stops_nothing(
    world, inject, monkeypatch, owner, name, read, is_updating
):
    if is_updating:
        world.deploy(deployment(code="hangs", **ONE_CPU), app="bad")
        world.run(1)
    before = world.phase("bad"), world.processes(), dict(world.router.routes)
    inject(owner, name, is_bad)
    for _ in range(3):
        read(world)
        world.run(1)
    assert (world.phase("bad"), world.processes(), world.router.routes) == before
    assert tracebacks(world) == ["bad"]
    assert "RuntimeError: injected" in app_status(world, "bad")["message"]
    assert app_status(world, "good")["status"] == "RUNNING"
    assert app_status(world, "good")["message"] == ""

    monkeypatch.undo()
    read(world)
    assert app_status(world, "bad")["message"] == ""


@pytest.mark.parametrize("name", ["reconcile", "autoscale"])
def test_an_update_that_raises_is_rolled_back(world, inject, name):
    serving = world.router.members(("bad", "Model"))
    inject(Deployment, name, lambda one, *_: is_faulty(one.record))
    world.deploy(deployment(code="faulty", **ONE_CPU), app="bad")
    world.settle()
    assert world.router.members(("bad", "Model")) == serving
    assert app_status(world, "bad")["deploys"][-1]["outcome"] == "rolled_back"
    assert tracebacks(world) == ["bad"]


def test_an_update_that_cannot_be_loaded_is_rolled_back(world, inject):
    serving = world.router.members(("bad", "Model"))
    world.deploy(deployment(code="faulty", **ONE_CPU), app="bad")
    inject(Deployment, "__init__", lambda one, cluster, record: is_faulty(record))
    world.restart_controller()
    world.settle()
    assert world.router.members(("bad", "Model")) == serving
    assert app_status(world, "bad")["deploys"][-1]["outcome"] == "rolled_back"


def test_an_application_fails_if_its_rollback_raises_too_and_can_be_deleted(world, inject):
    inject(Application, "reconcile", is_bad)
    world.deploy(deployment(code="other"), app="bad")
    world.run(WINDOW_S)
    assert world.phase("bad") == "failed"
    assert_released(world)
    world.controller.apply([], ["bad"])
    world.settle()
    assert list(world.controller.apps) == ["good"]


def test_an_application_that_raises_while_it_is_deleted_is_released(world, inject):
    inject(Deployment, "retire", is_bad)
    world.controller.apply([], ["bad"])
    world.settle()
    assert_released(world)


def test_an_application_that_raises_does_not_block_a_shutdown(world, inject):
    inject(Deployment, "retire", is_bad)
    world.controller.close()
    world.run_until(lambda: world.controller.is_finished)
    assert not world.processes()
    assert world.phase("bad") == "running"


MODEL = """
from miniserve import serve

@serve.deployment(ray_actor_options={options}, progress_deadline_s=1 if {options} else 60)
def model():
    return "hello"

app = model.bind()
"""


def test_a_tiny_demand_for_a_missing_resource_harms_no_other_application(started):
    started.deploy(MODEL.format(options={}))
    controller = started.status()["controller_info"]["pid"]
    tiny = MODEL.format(options={"resources": {"foo": 1e-7}})
    started.deploy(tiny, "--name", "tiny", "--route-prefix", "/tiny", module="tiny", code=1)
    wait_until(lambda: started.app("tiny")["status"] == "DEPLOY_FAILED")
    assert "it needs 1e-07 foo, and the most free on a node is 0" in started.app("tiny")["message"]
    assert started.get().text == "hello"
    assert started.status()["controller_info"]["pid"] == controller


def test_a_spec_that_the_store_could_not_read_back_is_refused(world):
    nested = 1
    for _ in range(198):  # pydantic writes JSON that is nested deeper than it reads.
        nested = [nested]
    with pytest.raises(ConfigError, match=r"application bad cannot be stored.*recursion limit"):
        world.deploy(deployment(user_config=nested, **ONE_CPU), app="bad")
    world.restart_controller()
    world.settle()
    assert world.phase("good") == world.phase("bad") == "running"


def test_an_exception_in_the_node_policy_is_reported_once_and_ends_nothing(world, inject):
    inject(NodeScaler, "decide", lambda *_: True)
    config = ClusterConfig.parse({"provider": "local", "node_types": {}})
    driver = NodeScalerDriver(config, world.controller, None)
    assert driver._decide() == driver._decide() == NodeActions()
    assert tracebacks(world) == [None]


async def test_an_exception_in_a_request_goes_to_its_sender_and_the_mailbox_runs_on():
    mailbox = Mailbox()
    async with asyncio.TaskGroup() as tasks:
        running = tasks.create_task(mailbox.run(lambda: None, lambda: 60))
        with pytest.raises(ZeroDivisionError):
            await mailbox.ask(lambda: 1 / 0)
        assert await mailbox.ask(lambda: "next") == "next"
        running.cancel()
