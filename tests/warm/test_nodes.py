"""Templates and their nodes: placement, and a shortage of memory."""

import sys

import pytest

from tests.support.harness import is_alive, wait_until
from tests.support.nodes import join, nodes_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="templates need Linux")

APP = """
    scaling = dict(min_replicas=0, initial_replicas=1, downscale_delay_s=0.5)

    @serve.deployment(warm_start="model", autoscaling_config=scaling, ray_actor_options={options})
    class Model:
        def __init__(self):
            record("constructed")

        def __call__(self):
            return "ok"

    app = Model.bind()
"""
SHORT_OF_MEMORY = """
import os, psutil

measure = psutil.virtual_memory

def virtual_memory():
    return measure()._replace(available=0) if os.path.exists({gate!r}) else measure()

psutil.virtual_memory = virtual_memory
"""


def templates_on(instance, node):
    return instance.status()["nodes"][node]["templates"]


def test_a_replica_wakes_on_the_node_that_has_its_template(instance):
    instance.start("--resources", '{"CPU": 0}')
    join(instance, "large", CPU=4)
    instance.deploy(APP.format(options={"num_cpus": 1}))
    join(instance, "snug", CPU=1)  # It is the better fit, but it is cold.
    wait_until(lambda: not instance.replicas(state=None))
    with instance.traffic(1):
        assert wait_until(lambda: nodes_of(instance)) == ["large"]
    assert len(instance.records("constructed")) == 1


def test_an_unused_template_goes_when_memory_is_short(instance, tmp_path):
    gate = str(instance.folder / "short.gate")
    (tmp_path / "sitecustomize.py").write_text(SHORT_OF_MEMORY.format(gate=gate))
    instance.start(env={"PYTHONPATH": str(tmp_path)})
    instance.deploy(APP.format(options={}))
    wait_until(lambda: not instance.replicas(state=None))
    (template,) = templates_on(instance, "head")
    instance.open_gate("short")
    wait_until(lambda: not is_alive(template["pid"]))
    assert "memory is short" in instance.cli("logs", "worker").stdout
    assert instance.get().text == "ok"
