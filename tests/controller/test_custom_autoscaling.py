import json
import sys

import pytest

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.autoscaler import Autoscaler
from miniserve.policy.autoscaling.signals import ReplicaCapacity, Sample
from tests.support.harness import ROOT, stays, wait_until

APP = """
    def policy(ctx):
        record("calls", f"{os.getpid()} {ctx.policy_state.get('calls', 0)}")
        return eval((HERE / "wish").read_text()), {"calls": ctx.policy_state.get("calls", 0) + 1}

    def for_both(contexts):
        return {one: 3 for one in contexts if one.name == "Inner"}, None

    QUICK = {"min_replicas": 0, "max_replicas": 3, "upscale_delay_s": 0, "downscale_delay_s": 0}

    @serve.deployment(autoscaling_config=QUICK | {"policy": {"policy_function": policy}})
    class Model:
        def __init__(self, inner=None):
            pass

    app = Model.bind()
    both = Model.bind(Model.options(name="Inner").bind())
"""


def deploy_config(instance, app, code=0, **top):
    path = instance.write("serve.yaml", json.dumps({"applications": [app], **top}))
    return instance.cli("deploy", path, code=code)


def target(instance, name=None):
    return instance.deployment(name)["target_num_replicas"]


def test_a_policy_scales_without_traffic_and_a_broken_one_keeps_the_count(started):
    def wish(expression):
        started.write("wish.new", expression).replace(started.folder / "wish")

    def problems():
        return " ".join(one["message"] for one in started.deployment()["problems"])

    wish("1.5")
    started.deploy(APP)
    wait_until(lambda: len(started.replicas()) == 2)
    assert "main:policy wants 1.5" in started.deployment()["why"]
    wait_until(lambda: len(started.records("calls")) > 1)
    (pid, first), (_, second) = map(str.split, started.records("calls")[:2])
    assert (first, second) == ("0", "1")
    assert int(pid) not in (started.status()["controller_info"]["pid"], *started.pids())

    for expression, cause in {
        "1 / 0": "ZeroDivisionError",
        "float('nan')": "a count should be a number",
        "os._exit(1)": "its process died",
        "'many'": "got 'many'",
        "time.sleep(600)": "did not return within 5 s",
    }.items():
        wish(expression)
        wait_until(lambda cause=cause: cause in problems())
        assert target(started) == 2
    wish("99")
    wait_until(lambda: target(started) == 3 and not problems())
    wish("0")
    wait_until(lambda: target(started) == 0)


def test_an_applications_policy_decides_for_several_deployments(started):
    started.write("main.py", APP)
    policy = {"policy_function": "main:for_both"}
    deploy_config(started, {"import_path": "main:both", "autoscaling_policy": policy})
    wait_until(lambda: target(started, "Inner") == 3)
    assert (target(started), started.records("calls")) == (0, [])

    before = started.app()["deploys"]
    policy = {"policy_function": "main:nosuch"}
    done = deploy_config(started, {"import_path": "main:both", "autoscaling_policy": policy}, 2)
    assert "policy main:nosuch cannot be loaded: module main has no attribute" in done.stderr
    assert started.app()["deploys"] == before


def test_the_example_scales_on_its_own_queue_live_and_in_the_simulator(instance):
    instance.run(ROOT / "examples/queue_depth.py")
    for _ in range(80):
        instance.get()
    wait_until(lambda: target(instance) > 1)

    rows = [f"{number / 30},1" for number in range(900)]
    instance.write("trace.csv", "\n".join(["timestamp,duration_s", *rows]))
    flags = ["--set=policy=queue_depth:by_queue_depth", "--set=upscale_delay_s=1", "--startup=1"]
    flags += ["--set=max_ongoing_requests=20", "--json"]

    def peak(*more):
        env = {"PYTHONPATH": str(ROOT / "examples")}
        done = instance.cli("simulate", "trace.csv", *flags, *more, env=env)
        return json.loads(done.stdout)["peak_replicas"]

    assert peak() == 1
    assert 3 <= peak("--stat=queue_depth=in_flight") <= 8


def counts_for(wishes, start, **options):
    """The count after each second, in which the policy has one of `wishes`."""
    policy = {"policy_function": "a:b"}
    config = AutoscalingConfig(policy=policy, max_replicas=20, **options)
    autoscaler, counts = Autoscaler(config), [start]
    for now, wish in enumerate(wishes):
        autoscaler.custom.wish = wish
        decision = autoscaler.decide(now, Sample(), ReplicaCapacity(counts[-1], counts[-1], 5, 1))
        counts.append(decision.target if decision else counts[-1])
    return counts[1:]


@pytest.mark.parametrize(
    ("wishes", "start", "options", "counts"),
    [
        ([9, 9, 9, 9], 1, {"upscale_delay_s": 2}, [1, 1, 9, 9]),
        ([9, 1, 9, 1], 1, {"upscale_delay_s": 2}, [1, 1, 1, 1]),
        ([9, 9], 1, {"upscale_delay_s": 0, "upscaling_factor": 0.5}, [5, 7]),
        ([0, 0, 0], 9, {"downscale_delay_s": 1, "min_replicas": 2}, [9, 2, 2]),
        ([4], 0, {"min_replicas": 0}, [4]),
        ([None, None], 5, {"downscale_delay_s": 0}, [5, 5]),
    ],
)
def test_delays_factors_and_bounds_apply_around_a_policy(wishes, start, options, counts):
    assert counts_for(wishes, start, **options) == counts


@pytest.mark.parametrize(("function", "count"), [("max", 10), ("mean", 3), ("min", 1)])
def test_the_aggregation_function_reduces_the_load(function, count):
    options = {"upscale_delay_s": 0, "downscale_delay_s": 0, "look_back_period_s": 4}
    config = AutoscalingConfig(aggregation_function=function, max_replicas=20, **options)
    autoscaler, target = Autoscaler(config), 1
    for now, load in enumerate([1, 1, 1, 1, 20, 1]):
        sample = Sample(mean=load, peak=load, running=load)
        decision = autoscaler.decide(now, sample, ReplicaCapacity(target, target, 5, 1))
        target = decision.target if decision else target
    assert target == count


FIXED = "app = serve.deployment(lambda: os.getpid(), name='Model', num_replicas=3).bind()"


def test_an_external_scaler_sets_counts_down_to_zero(started):
    def scale(count, deployment="Model"):
        path = f"/api/v1/applications/default/deployments/{deployment}/scale"
        reply = started.admin(path, "POST", {"target_num_replicas": count})
        return reply.status, *reply.json()

    started.deploy(FIXED)
    assert scale(1) == (412, "error")
    app = {"import_path": "main:app", "external_scaler_enabled": True}
    deploy_config(started, app)
    assert (scale(-1), scale(1, "Other")) == ((400, "error"), (404, "error"))
    for count in (0, 2):
        assert scale(count) == (200, "message")
        wait_until(lambda count=count: len(started.replicas(state=None)) == count)
    app["deployments"] = [{"name": "Model", "num_replicas": "auto"}]
    assert "cannot autoscale too" in deploy_config(started, app, 2).stderr


def test_target_capacity_scales_counts_and_restarts_nothing(started):
    started.write("main.py", FIXED)
    deploy_config(started, {"import_path": "main:app"}, target_capacity=1)
    first = started.pids()
    for percent, count in [(50, 2), (None, 3), (0, 0)]:
        assert first[0] in started.pids()
        deploy_config(started, {"import_path": "main:app"}, target_capacity=percent)
        assert (target(started), started.status()["target_capacity"]) == (count, percent)
    stays(lambda: started.app()["status"] == "RUNNING", 0.5)


def test_a_script_defines_its_own_policy_class(started):
    script = started.write(
        "script.py",
        """
        class Always:
            def __init__(self, count):
                self.count = count

            def __call__(self, ctx):
                return self.count, {}

        policy = serve.config.AutoscalingPolicy(policy_function=Always, policy_kwargs={"count": 2})
        scaling = {"max_replicas": 3, "upscale_delay_s": 0, "policy": policy}
        if __name__ == "__main__":
            serve.run(serve.deployment(lambda: 1, name="Model", autoscaling_config=scaling).bind())
        """,
    )
    process = started.spawn(script, program=[sys.executable])
    assert process.wait(60) == 0, process.output()
    wait_until(lambda: target(started) == 2)
