"""Pickles that hold options, or classes built on them, load in a later or an earlier release."""

import os
import pickle
import re
import subprocess
import sys

import pytest

from miniserve.app import stored_pickles
from miniserve.config import AutoscalingConfig, HTTPOptions, LoggingConfig, ProxyLocation
from tests.released import release

PICKLE_OWN_MODELS = """
import sys, cloudpickle, pydantic
from miniserve.config import AutoscalingConfig, HTTPOptions

class Settings(pydantic.BaseModel):
    scaling: AutoscalingConfig
    http: HTTPOptions

class Tuned(AutoscalingConfig):
    label: str = ""

sys.stdout.buffer.write(cloudpickle.dumps((Settings, Tuned)))
"""


def run_released(released, script, stdin=b""):
    return subprocess.run(
        [sys.executable, "-P", "-c", script],
        input=stdin,
        env=os.environ | release.environment(released),
        stdout=subprocess.PIPE,
        check=True,
    ).stdout


def test_a_users_model_that_is_built_on_options_still_loads_and_validates(released):
    settings, tuned = stored_pickles.loads(run_released(released, PICKLE_OWN_MODELS))
    values = {"scaling": {"max_replicas": 3}, "http": {"port": 1}}
    assert settings(**values).model_dump() == values
    assert tuned(label="a").is_adaptive
    with pytest.raises(ValueError, match="is above max_replicas"):
        tuned(min_replicas=2)


def test_the_release_loads_the_public_options_that_this_code_pickles(released):
    options = [
        AutoscalingConfig(max_replicas=3),
        HTTPOptions(port=1),
        LoggingConfig(encoding="JSON"),
        ProxyLocation.HeadOnly,
    ]
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer), end='')"
    loaded = run_released(released, script, pickle.dumps(options)).decode()
    newer_options = (
        r"(ws_ping_\w+=20.0|request_timeout_status=408|aggregation_function='mean'|policy=None), "
    )
    assert loaded == re.sub(newer_options, "", repr(options))
