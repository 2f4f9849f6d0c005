"""What a deploy says when its application cannot be imported."""

import pytest


@pytest.mark.parametrize(
    "statement",
    [
        "raise OSError('no weights')",
        "raise OSError('no weights') from ValueError('never raised')",
        "raise ExceptionGroup('several', [OSError('no weights')])",
    ],
    ids=["plain", "with a cause that has no traceback", "group"],
)
def test_an_error_in_the_module_is_reported_as_a_failed_import_with_its_line(shared, statement):
    stderr = shared.deploy(statement, code=1).stderr
    assert "importing main:app failed:" in stderr
    assert statement in stderr


def test_a_wrong_target_is_reported_without_a_traceback(shared):
    stderr = shared.deploy("app = 42", code=2).stderr
    assert "main:app is not an application" in stderr
    assert "importing" not in stderr and "ConfigError" not in stderr
