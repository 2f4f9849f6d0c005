import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.fixture
def background():
    """Runs a function in a thread. The test's end does not wait for a request that hangs."""
    pool = ThreadPoolExecutor(8)
    yield pool.submit
    pool.shutdown(wait=False)


@pytest.fixture
def empty_head(instance):
    """A head that has no room for a replica with a CPU."""
    return instance.start("--resources", '{"CPU": 0}')


@pytest.fixture
def short_folder():
    """An empty folder whose path leaves room for the name of a Unix socket."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        yield Path(folder)
