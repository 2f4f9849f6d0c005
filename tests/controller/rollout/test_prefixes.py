"""A route prefix that moves between applications in one deploy."""

from random import Random

import pytest

from miniserve.controller.admin.spec_edits import rolled_back
from miniserve.controller.admin.specs import check_route_prefixes
from miniserve.exceptions import ConfigError
from miniserve.spec import AppSpec, DeployOptions
from tests.support.harness import wait_until
from tests.support.world import World, deployment


def app_spec(name, prefix, code="good"):
    return AppSpec(name=name, route_prefix=prefix, deployments=[deployment(code=code)])


class PrefixWorld(World):
    """After each step, no prefix has two claimants, and those in `needed` are served."""

    needed = frozenset()

    def __init__(self, **prefixes):
        super().__init__(keys=[(name, "Model") for name in "abc"], head={"CPU": 8})
        self.apply(*(app_spec(name, prefix) for name, prefix in prefixes.items()))
        self.settle()

    def apply(self, *specs, remove=()):
        apps = self.controller.apps
        check_route_prefixes(specs, {name: apps[name].record for name in apps.keys() - remove})
        self.controller.apply(specs, remove)
        self.step()

    def record(self, name):
        return self.controller.apps[name].record

    def step(self):
        super().step()
        claims = [prefix for prefix in self.claims().values() if prefix]
        assert len(claims) == len(set(claims))
        assert self.needed <= self.served().keys()

    def claims(self):
        apps = self.controller.apps.values()
        return {app.name: app.record.spec.route_prefix for app in apps if app.serving_spec}

    def served(self):
        return {prefix: key[0] for prefix, key in self.controller.registry.route_prefixes().items()}

    def assert_ends_with(self, **prefixes):
        self.settle()
        assert self.claims() == prefixes
        assert self.served() == {prefix: name for name, prefix in prefixes.items() if prefix}


def case(before, deployed, after, needed):
    return pytest.param(before, deployed, after, needed, id=f"{before} then {deployed}")


def parse_prefixes(text):
    pairs = (word.split("=") for word in text.split())
    return {name: prefix or None for name, prefix in pairs}


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("before", "deployed", "after", "needed"),
    [
        case("a=/x", "a:/y:new b:/x:new", "a=/y b=/x", "/x"),
        case("a=/x b=/z", "a:/y:good b:/x:new", "a=/y b=/x", "/x"),
        case("a=/x b=/y", "a:/y:new b:/x:good", "a=/y b=/x", "/x /y"),
        case("a=/x", "a:/y:raises b:/x:new", "a=/x b=", "/x"),
        case("a=/x b=/z", "a:/y:raises b:/x:new", "a=/x b=/z", "/x /z"),
        case("a=/x b=/z", "a:/y:new b:/x:raises", "a=/y b=/z", "/z"),
        case("a=/x b=/y", "a:/y:raises b:/x:new", "a=/x b=/y", "/x /y"),
        case("a=/x b=/y", "a:/y:new b:/x:hangs", "a=/x b=/y", "/x /y"),
        case("a=/x b=/y", "a:/y:raises b:/x:hangs", "a=/x b=/y", "/x /y"),
        case("a=/x b=/y c=/z", "a:/y:new b:/z:new c:/x:new", "a=/y b=/z c=/x", "/x /y /z"),
        case("a=/x b=/y c=/z", "a:/y:new b:/z:new c:/x:raises", "a=/x b=/y c=/z", "/x /y /z"),
    ],
)
def test_a_prefix_has_one_application_throughout_a_move(before, deployed, after, needed, seed):
    world = PrefixWorld(**parse_prefixes(before))
    world.needed = set(needed.split())
    world.apply(*(app_spec(*word.split(":")) for word in deployed.split()))
    random = Random(seed)
    world.jumble(random, random.randrange(40))
    world.restart_controller()
    world.assert_ends_with(**parse_prefixes(after))


def test_a_prefix_stays_with_its_holder_until_the_new_application_is_ready():
    world = PrefixWorld(a="/x")
    world.apply(app_spec("a", "/y"), app_spec("b", "/x", "hangs"))
    world.run_until(lambda: world.phase("a") == "running")
    assert world.served() == {"/x": "a", "/y": "a"}


def test_a_prefix_stays_with_its_holder_while_the_new_application_is_checked():
    world = PrefixWorld(a="/x")
    world.needed = {"/x"}
    checked = app_spec("b", "/x")
    checked.deploy_options = DeployOptions(check_timeout_s=60)
    world.apply(app_spec("a", "/y"), checked)
    world.run_until(lambda: world.record("b").canary.stage == "preview")
    world.run(2)
    assert world.served() == {"/x": "a", "/y": "a"}
    world.controller.pass_check("b", 1)
    world.assert_ends_with(a="/y", b="/x")


def test_the_prefix_of_a_deleted_application_passes_on_at_once():
    world = PrefixWorld(a="/x", b="/z")
    world.needed = {"/x"}
    world.apply(app_spec("b", "/x", "new"), remove=["a"])
    world.assert_ends_with(b="/x")


@pytest.mark.parametrize("is_by_hand", [True, False])
def test_a_rollback_after_a_swap_leaves_the_prefixes_and_says_so(is_by_hand):
    world = PrefixWorld(a="/x", b="/y")
    world.needed = {"/x", "/y"}
    world.apply(app_spec("a", "/y", "new"), app_spec("b", "/x", "new"))
    world.settle()
    world.restart_controller()
    world.settle()
    if is_by_hand:
        world.apply(rolled_back(world.record("a"), None))
    else:
        world.find(app="a").record.crashes = 2
        world.run(1)
    world.assert_ends_with(a="/y", b="/x")
    assert world.record("a").spec.version == app_spec("a", "/x").version
    said = "b keeps it, and a stays at /y"
    assert said in world.record("a").message
    assert sum(said in event.message for event in world.controller.cluster.events) == 1


def test_only_the_application_that_took_a_prefix_over_can_deploy_to_it():
    world = PrefixWorld(a="/x")
    world.apply(app_spec("a", "/y", "new"), app_spec("b", "/x"))
    world.settle()
    with pytest.raises(ConfigError, match="'/x' belongs to application"):
        world.apply(app_spec("c", "/x"))
    world.apply(app_spec("b", "/x", "new"))
    world.assert_ends_with(a="/y", b="/x")


def test_a_double_claim_that_an_earlier_release_stored_goes_to_the_application_that_served_it():
    world = PrefixWorld(a="/x", b="/y")
    for name in "ab":
        record = world.record(name)
        record.spec.route_prefix = "/x"
        record.held_prefixes = None
    world.controller.cluster.is_dirty = True
    world.step()
    world.assert_ends_with(a=None, b="/x")


SAY = """
@serve.deployment
class Say:
    def __init__(self, word):
        if word == "slow":
            wait_for_gate("start")
        self.word = word

    def __call__(self):
        return self.word

def build(args):
    return Say.bind(args["word"])
"""
CONFIG = """
applications:
  - {{name: a, import_path: "say:build", route_prefix: {}, args: {{word: {}}}}}
  - {{name: b, import_path: "say:build", route_prefix: {}, args: {{word: {}}}}}
"""


def test_no_request_fails_during_a_swap_and_a_rollback_of_one_side(shared):
    shared.write("say.py", SAY)
    shared.cli("deploy", shared.write("apps.yaml", CONFIG.format("/x", "a1", "/y", "b1")))
    with shared.traffic(1, "/x", 0.005) as at_x, shared.traffic(1, "/y", 0.005) as at_y:
        swap = shared.write("apps.yaml", CONFIG.format("/y", "a2", "/x", "slow"))
        shared.cli("deploy", swap, "--no-wait")
        wait_until(lambda: shared.app("a")["status"] == "RUNNING")
        assert (shared.get("/x").text, shared.get("/y").text) == ("a2", "b1")
        shared.open_gate("start")
        wait_until(lambda: shared.app("b")["status"] == "RUNNING")
        assert "b keeps it, and a stays at /y" in shared.cli("rollback", "a").stdout
        assert (shared.get("/x").text, shared.get("/y").text) == ("slow", "a1")
    assert at_x.failures + at_y.failures == []
    config = shared.admin("/api/serve/config").json()
    assert [app["route_prefix"] for app in config["applications"]] == ["/y", "/x"]
