"""The variables of an application's process, given those of its node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from miniserve.exceptions import MiniserveError
from miniserve.worker import variables
from miniserve.worker.variables import Reservation

NODE = {"PATH": "/bin", "KEY": "secret", "EMPTY": "", "lower": "x", "NESTED": "${KEY}"}
DEVICES = "CUDA_VISIBLE_DEVICES"
ORDER = "CUDA_DEVICE_ORDER"
BCRYPT = "$2b$12$KEY.abcdefghijklmnopqrstuv"


def expand(value, folder=None):
    return variables.for_process({"A": value}, folder, None, NODE)["A"]


@pytest.mark.parametrize(
    ("value", "expanded"),
    [
        ("${PATH}:/opt/tools/bin", "/bin:/opt/tools/bin"),
        ("${KEY}${lower}${EMPTY}", "secretx"),
        ("${NESTED}", "${KEY}"),
        ("$${KEY} $${UNSET}", "${KEY} ${UNSET}"),
        ("$$${KEY} $$$${KEY}", "$secret $${KEY}"),
    ],
)
def test_placeholders_are_expanded_once_and_can_be_escaped(value, expanded):
    assert expand(value) == expanded


@pytest.mark.parametrize(
    "value", [BCRYPT, "pa$$word", "$PATH", r"^\d{3}$", "${1}", "$${1}", "${}", "${a.b}", "${KEY"]
)
def test_any_other_dollar_sign_stays(value):
    assert expand(value) == value


@given(st.lists(st.sampled_from(["$", "{", "}", "KEY", "1", " "])).map("".join))
def test_text_without_a_name_in_braces_is_unchanged(text):
    if "${KEY" not in text:
        assert expand(text) == text


def test_an_unset_name_is_an_error_that_shows_no_value():
    with pytest.raises(MiniserveError, match=r"A in env_vars uses \$\{UNSET\}") as raised:
        expand("private ${KEY} ${UNSET}")
    assert "secret" not in str(raised.value) and "private" not in str(raised.value)


def test_the_working_folder_is_pwd_and_the_nodes_python_path_keeps_its_meaning(
    monkeypatch, tmp_path
):
    assert expand("${PWD}/lib", folder="/app") == "/app/lib"
    monkeypatch.chdir(tmp_path)
    added = variables.for_process({}, "/app", None, {"PYTHONPATH": "lib:/abs"})
    assert added == {"PWD": "/app", "PYTHONPATH": f"{tmp_path}/lib:/abs"}


@pytest.mark.parametrize(
    ("node", "env_vars", "openmp", "mkl"),
    [
        ({}, {}, "2", "2"),
        ({"OMP_NUM_THREADS": ""}, {}, "2", "2"),
        ({"OMP_NUM_THREADS": "7"}, {}, "7", None),
        ({"MKL_NUM_THREADS": "7"}, {}, "2", "7"),
        ({"OMP_NUM_THREADS": "7"}, {"OMP_NUM_THREADS": "3"}, "3", None),
    ],
)
def test_reserved_cpus_override_no_thread_count(node, env_vars, openmp, mkl):
    seen = node | variables.for_process(env_vars, None, Reservation(2.5, []), node)
    assert (seen["OMP_NUM_THREADS"], seen.get("MKL_NUM_THREADS")) == (openmp, mkl)


@pytest.mark.parametrize(
    ("allowed", "reserved", "named", "seen"),
    [
        (None, [1, 2], None, "1,2"),
        (None, [1], "5", "5"),
        ("3", [], None, "3"),
        ("3", [0], None, "3"),
        ("3", [1], None, "3"),
        ("3", [0, 1], None, "3"),
        ("5, 3", [1], None, "3"),
        ("5,3,-1,0", [2], None, "5"),
        ("GPU-aa,MIG-bb", [1], None, "MIG-bb"),
        ("", [0], None, ""),
        ("-1", [0], None, ""),
        ("5,3", [0], "3", "3"),
        ("5,3", [], "", ""),
        ("5,3", [], "-1", "-1"),
        ("5,3", [], "${CUDA_VISIBLE_DEVICES}", "5,3"),
    ],
)
def test_a_replica_sees_only_devices_that_its_node_allows(allowed, reserved, named, seen):
    node = {} if allowed is None else {DEVICES: allowed}
    env_vars = {} if named is None else {DEVICES: named}
    added = variables.for_process(env_vars, None, Reservation(0, reserved), node)
    assert (node | added)[DEVICES] == seen


@pytest.mark.parametrize(
    ("allowed", "named", "for_builder"), [("3", "0", ""), ("3", "3,4", "3"), ("", "GPU-aa", "")]
)
def test_env_vars_cannot_name_another_device(allowed, named, for_builder):
    node = {DEVICES: allowed}
    with pytest.raises(MiniserveError, match="names a device outside"):
        variables.for_process({DEVICES: named}, None, Reservation(0, []), node)
    assert variables.for_process({DEVICES: named}, None, None, node)[DEVICES] == for_builder


@pytest.mark.parametrize(
    ("node", "reserved", "order"),
    [
        ({}, [], "PCI_BUS_ID"),
        ({DEVICES: "GPU-aa"}, [0], "PCI_BUS_ID"),
        ({DEVICES: "3", ORDER: "PCI_BUS_ID"}, [], "PCI_BUS_ID"),
        ({DEVICES: "3"}, [], "FASTEST_FIRST"),
        ({}, [1], "FASTEST_FIRST"),
    ],
)
def test_the_nodes_indexes_keep_the_nodes_device_order(node, reserved, order):
    added = variables.for_process({ORDER: "PCI_BUS_ID"}, None, Reservation(0, reserved), node)
    assert added[ORDER] == order
