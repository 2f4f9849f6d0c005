import subprocess

import pytest

from tests.released import release


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder that holds the released package."""
    folder = tmp_path_factory.mktemp("released")
    try:
        release.extract(folder)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        pytest.skip(f"needs git, and commit {release.COMMIT} in the history: {error}")
    return folder
