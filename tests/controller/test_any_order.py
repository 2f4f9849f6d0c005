"""Whatever happens, in whatever order, the controller keeps the promises that `World` checks.

ORDERS=5000 tries that many orders of events, where the default is a quick sample.
`test_every_transition.py` adds a directed order for each row of the two state machines.
"""

import contextlib
import os
import random

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from miniserve.exceptions import ConfigError
from miniserve.wire import messages
from tests.support.fake_peers import Worker
from tests.support.world import WINDOW_S, World, deployment

ORDERS = int(os.environ.get("ORDERS", "100"))
APPS = ("app", "other")
KEYS = [(app, name) for app in APPS for name in ("Model", "Front")]
ELASTIC = {"min_replicas": 0, "max_replicas": 4, "upscale_delay_s": 1, "downscale_delay_s": 2}

apps = st.sampled_from(["app", "app", "other"])
picks = st.integers(0, 11)
rooms = st.sampled_from([{"CPU": 2}, {"CPU": 4}, {"CPU": 3, "GPU": 2}])
codes = st.sampled_from(["good", "good 2", "good 3", "raises", "hangs"])
good_codes = st.sampled_from(["good 2", "good 3"])
counts = st.sampled_from(
    [{"num_replicas": count} for count in (3, 1, 2, 5)] + [{"autoscaling_config": ELASTIC}]
)
user_configs = st.sampled_from([None, 1, 2, "raises", "hangs"])
manners = st.fixed_dictionaries(
    {},
    optional={
        "ray_actor_options": st.sampled_from([{"num_cpus": 1}, {"num_cpus": 2}, {"num_gpus": 0.5}]),
        "max_surge_percent": st.sampled_from([0, 50]),
        "rolling_update_percentage": st.sampled_from([0.5, 1.0]),
        "max_replicas_per_node": st.just(2),
    },
)
canaries = st.sampled_from(
    [
        {"canary": {"steps": [10]}},
        {"canary": {"steps": [25, 50], "step_duration_s": 2}},
        {"canary": {"steps": [100]}, "check_timeout_s": 10},
        {"check_timeout_s": 10},
    ]
)
# What goes on before the next rule: a seed, and a number of single events.
aftermaths = st.tuples(st.integers(0, 999), st.sampled_from([25, 0, 5, 80]))


class AnyOrder(RuleBasedStateMachine):
    world = None

    @initialize(head=rooms, others=st.lists(rooms, max_size=2), count=counts, manner=manners)
    def begin(self, head, others, count, manner):
        self.world = World(KEYS, head=head, **dict(zip("bc", others, strict=False)))
        self.wishes = {
            app: {"code": "good", "count": count, "manner": manner, "config": None, "front": None}
            for app in APPS
        }
        self.change("app", (0, 0))
        self.world.run(2)

    def change(self, app, then, how=None, **changes):
        wish = self.wishes[app] = self.wishes[app] | changes
        options = wish["count"] | wish["manner"] | {"user_config": wish["config"]}
        specs = [deployment("Model", wish["code"], **options)]
        if wish["front"]:
            specs.append(deployment("Front", wish["front"], ["Model"], num_replicas=2))
        spec = self.world.deploy(*specs, app=app, **(how or {}))
        self.go_on(then)
        return spec

    def go_on(self, then):
        self.world.jumble(random.Random(then[0]), then[1])

    @rule(app=apps, code=codes, then=aftermaths)
    def deploy_code(self, app, code, then):
        self.change(app, then, code=code)

    @rule(app=apps, code=codes, manner=manners, front=st.none() | codes, then=aftermaths)
    def deploy_another_shape(self, app, code, manner, front, then):
        self.change(app, then, code=code, manner=manner, front=front)

    @rule(app=apps, code=codes, how=canaries, then=aftermaths)
    def deploy_canary(self, app, code, how, then):
        with contextlib.suppress(ConfigError):  # The stable spec has another ingress.
            self.change(app, then, how, code=code)

    @rule(app=apps, config=user_configs, how=canaries, then=aftermaths)
    def reconfigure_canary(self, app, config, how, then):
        with contextlib.suppress(ConfigError):
            self.change(app, then, how, config=config)

    @rule(code=good_codes, is_chain=st.booleans(), how=canaries, then=aftermaths)
    def begin_promotion(self, code, is_chain, how, then):
        """Chance alone seldom gets this far, so the rules that follow would miss a promotion."""
        front = "good" if is_chain else None
        self.change("app", (0, 0), code="good", config=None, front=front)
        self.world.run(4)
        with contextlib.suppress(ConfigError):
            self.change("app", (0, 0), how, code=code, front=front and code)
        for _ in range(2):
            if self.world.canary() and self.world.canary().stage != "promoting":
                self.world.run(2)
                self.have_canaries_ended()
        self.go_on(then)

    @precondition(lambda self: self.apps_with_canary())
    @rule(pick=picks, is_good=st.sampled_from([True, True, False]), then=aftermaths)
    def decide_canary(self, pick, is_good, then):
        app = chosen(self.apps_with_canary(), pick)
        if is_good:
            self.approve(app)
        else:
            self.world.controller.abort(app.name, app.record.history[-1].number, "It is wrong.")
        self.go_on(then)

    def apps_with_canary(self):
        return [app for app in self.world.controller.apps.values() if app.record.canary]

    def approve(self, app):
        if app.record.canary.stage == "preview":
            self.world.controller.pass_check(app.name, app.record.history[-1].number)
        elif app.record.canary.stage == "serving":
            self.world.controller.promote(app.name)

    def have_canaries_ended(self):
        for app in self.apps_with_canary():
            self.approve(app)
        return not self.apps_with_canary()

    @rule(app=apps, count=counts, then=aftermaths)
    def scale(self, app, count, then):
        self.change(app, then, count=count)

    @rule(app=apps, config=user_configs, then=aftermaths)
    def reconfigure(self, app, config, then):
        self.change(app, then, config=config)

    @rule(app=apps, then=aftermaths)
    def delete(self, app, then):
        if app in self.world.controller.apps:
            self.world.controller.apply([], [app])
        self.go_on(then)

    @rule(app=apps, in_flight=st.sampled_from([0, 1, 20]), then=aftermaths)
    def change_load(self, app, in_flight, then):
        self.world.router.in_flight[app, "Model"] = in_flight
        self.go_on(then)

    @rule(app=apps, does_newest_fail=st.booleans(), then=aftermaths)
    def serve_requests(self, app, does_newest_fail, then):
        """Every running version reports requests. Those of the newest may all have failed."""
        if app in self.world.controller.apps:
            self.report_requests(self.world.controller.apps[app], does_newest_fail)
        self.go_on(then)

    def report_requests(self, app, does_newest_fail):
        newest = {spec.version for spec in app.record.spec.deployments}
        for side in app.all_deployments:
            for revision in side.revisions:
                if revision.count("running"):
                    errors = 50 if does_newest_fail and revision.version in newest else 0
                    self.world.report_calls(side.key, revision.version, 50, errors)

    @rule(code=good_codes, how=st.none() | canaries, then=aftermaths)
    def deploy_a_version_that_fails_its_requests(self, code, how, then):
        self.change("app", (0, 0), code="good", config=None)
        self.world.run(4)
        self.report_requests(self.world.controller.apps["app"], does_newest_fail=False)
        self.world.run(1)
        with contextlib.suppress(ConfigError):
            self.change("app", (0, 0), how, code=code)
        self.world.run(2)
        self.report_requests(self.world.controller.apps["app"], does_newest_fail=True)
        self.go_on(then)

    @precondition(lambda self: self.world.processes())
    @rule(pick=picks, is_sick=st.booleans(), then=aftermaths)
    def hurt_replica(self, pick, is_sick, then):
        worker, process = chosen(self.world.processes(), pick)
        if is_sick and process.report.state == "ready":
            worker.update(process, state="unhealthy", error="It failed 3 health checks in a row.")
        else:
            worker.end(process, "The process was killed by signal 9.")
        self.go_on(then)

    @rule(pick=picks, how=st.sampled_from(["blips", "silence", "loss"]), then=aftermaths)
    def upset_link(self, pick, how, then):
        peer = chosen(self.world.peers, pick)
        peer.is_cut_off = how != "blips" and not peer.is_cut_off
        if how != "silence":
            self.world.hang_up(peer)
        self.go_on(then)

    @rule(name=st.sampled_from("bc"), room=rooms, is_gentle=st.booleans(), then=aftermaths)
    def add_or_end_node(self, name, room, is_gentle, then):
        if not (worker := self.world.workers.get(name)):
            self.world.workers[name] = Worker(name, room)
        elif is_gentle:
            worker.is_leaving = True
            worker.send(messages.NodeLeaving())
        else:
            self.world.remove(worker)
        self.go_on(then)

    @rule(then=aftermaths)
    def restart_controller(self, then):
        self.world.restart_controller()
        self.go_on(then)

    @rule(seconds=st.sampled_from([1, 4, 14]))
    def let_time_pass(self, seconds):
        self.world.run(seconds)

    def teardown(self):
        """Once the trouble ends it converges, a good deploy wins, and a delete leaves nothing."""
        if not (world := self.world):
            return
        world.router.in_flight.clear()
        for peer in world.peers:
            peer.is_cut_off = False
        for name in "vwxyz":
            world.workers[name] = Worker(name, {"CPU": 16, "GPU": 4})
        world.run_until(self.have_canaries_ended)
        world.settle()
        world.run(WINDOW_S + 1)
        spec = self.change("app", (0, 0), code="the last", config=3, front=None)
        world.settle()
        assert world.phase() == "running", world.describe()
        assert world.controller.apps["app"].record.spec == spec, world.describe()
        world.controller.apply([], list(world.controller.apps))
        world.settle()
        assert not world.controller.apps
        assert not world.processes()


def chosen(things, pick):
    return things[pick % len(things)]


@pytest.mark.timeout(120 + ORDERS)
def test_it_converges_and_keeps_its_promises_in_any_order_of_events():
    # A failure is reported as it was found: shrinking one takes many minutes.
    chosen_settings = settings(
        max_examples=ORDERS,
        stateful_step_count=20,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(AnyOrder, settings=chosen_settings)
