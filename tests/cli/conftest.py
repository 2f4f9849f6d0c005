import itertools

import pytest

from tests.cli.releases import App

_numbers = itertools.count(1)


@pytest.fixture
def app(shared):
    """An application that no other test uses, on the module's instance. It is not yet deployed."""
    return App(shared, f"app{next(_numbers)}")
