"""The steps that are read from the top of a module."""

import pytest

from miniserve.app.libraries.prediction import predict


@pytest.mark.parametrize(
    ("source", "modules"),
    [
        ("import json, lib_a.part\nfrom lib_b import name", ["lib_a.part", "lib_b"]),
        ("import miniserve, pydantic, own, lib_b", ["lib_own", "lib_b"]),
        ("from package import inner\nimport lib_b", ["lib_inner", "lib_b"]),
        ("import os\nFOLDER = os.path.dirname(__file__)\nimport lib_a", ["lib_a"]),
        ("if TYPE_CHECKING:\n    import lib_a\nimport lib_b", ["lib_b"]),
        ("def later():\n    import lib_a\nimport lib_b", ["lib_b"]),
        ("import lib_a\nlib_a.use('agg')\nimport lib_b", ["lib_a"]),
        ("import lib_a\nlib_a.MODE = 1\nimport lib_b", ["lib_a"]),
        ("import os\nos.environ['A'] = name()\nimport lib_a", []),
        ("def set_up():\n    os.environ.update(A='1')\nset_up()\nimport lib_a", []),
        ("try:\n    import lib_a\nexcept ImportError:\n    pass\nimport lib_b", []),
        ("import lib_a\n(", []),
    ],
)
def test_the_steps_end_where_the_code_could_do_anything(tmp_path, source, modules):
    (tmp_path / "main.py").write_text(source)
    (tmp_path / "own.py").write_text("import lib_own, main")
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__init__.py").write_text("from . import inner")
    (tmp_path / "package/inner.py").write_text("import lib_inner")
    assert [step.module for step in predict("main", [str(tmp_path)], {})] == modules


def test_a_step_has_the_variables_that_are_set_just_before_it(tmp_path):
    (tmp_path / "main.py").write_text(
        "import os\nos.environ['A'] = '1'\nos.environ.setdefault('B', '2')\nimport lib_a\n"
        "os.environ.setdefault('C', '3')\nimport lib_b"
    )
    steps = predict("main", [str(tmp_path)], {"B": "given"})
    assert [step.variables for step in steps] == [{"A": "1"}, {"C": "3"}]
