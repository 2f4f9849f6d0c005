import subprocess
import sys

import pytest

from tests.support.harness import ROOT

# Under --strict an ignore that hides nothing is an error, so each one asserts a complaint.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import Any, assert_type

import miniserve as serve
from miniserve.handle import DeploymentHandle, DeploymentResponse, DeploymentResponseGenerator
from miniserve.testing import TestClient

@serve.deployment(num_replicas=2)
class Model:
    async def __call__(self, text: str) -> float:
        assert_type(await self.lengths(text), int)
        await self.lengths(1)  # type: ignore[arg-type]
        return len(await self.load("a"))

    @serve.batch(max_batch_size=4)
    async def lengths(self, texts: list[str]) -> list[int]:
        return [len(text) for text in texts]

    @serve.multiplexed(max_num_models_per_replica=2)
    async def load(self, model_id: str) -> bytes:
        return b""

    def size(self) -> int:
        return 1

    async def tokens(self) -> AsyncIterator[str]:
        yield ""

@serve.deployment
def count(n: int) -> Iterator[int]:
    yield n

async def calls(model: DeploymentHandle[Model], unknown: DeploymentHandle) -> None:
    assert_type(await model.remote("a"), float)
    assert_type(model.size.remote(), DeploymentResponse[int])
    assert_type(await model.lengths.remote("a"), int)
    assert_type(await model.options(multiplexed_model_id="a").load.remote("a"), bytes)
    assert_type(model.options(stream=True).tokens.remote(), DeploymentResponseGenerator[str])
    assert_type(model.tokens.options(stream=True).remote(), DeploymentResponseGenerator[str])
    assert_type(model.deployment_name, str)
    assert_type(unknown.anything.remote(), DeploymentResponse[Any])
    model.sise  # type: ignore[attr-defined]

assert_type(serve.run(Model.options(num_replicas=1).bind()), DeploymentHandle[Model])
assert_type(TestClient(Model.bind()).handle.size.remote().result(), int)
assert_type(next(serve.run(count.bind()).options(stream=True).remote(1)), int)
Model.options(num_replica=1)  # type: ignore[call-arg]
"""


def test_handles_and_decorators_keep_their_types_under_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nstrict = true\nplugins = miniserve.mypy\nmypy_path = {ROOT}\n"
        "follow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "program.py"]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
