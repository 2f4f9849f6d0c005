"""Records keep the JSON keys that format 1 gave them."""

import json

import pytest

from miniserve.controller.records import AppRecord, DeploymentRecord
from miniserve.spec import AppSpec
from tests.support.world import deployment

OLD = AppSpec(name="app", deployments=[deployment(code="old")])
NEW = AppSpec(name="app", deployments=[deployment(code="new")])


@pytest.mark.parametrize(
    ("record", "field", "key"),
    [
        (AppRecord(spec=NEW, stable=OLD), "stable", "good"),
        (AppRecord(spec=NEW, previous_stable=OLD), "previous_stable", "before"),
        (
            DeploymentRecord(app="app", spec=deployment(), target=1, crashes=2),
            "crashes",
            "casualties",
        ),
    ],
)
def test_a_renamed_field_is_written_and_read_under_its_stored_key(record, field, key):
    stored = json.loads(record.model_dump_json())
    assert stored[key] and field not in stored
    assert getattr(type(record).model_validate(stored), field) == getattr(record, field)
