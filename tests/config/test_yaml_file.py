import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from miniserve.config import ClusterConfig, ServeConfig, yaml_file
from miniserve.config.yaml_file import dump, locate, read_options
from miniserve.exceptions import ConfigError

CLEAN = """\
http_options:
  port: 9000
applications:
  - name: shop
    import_path: shop:app
    runtime_env:
      env_vars:
        TOKEN: hunter2
    deployments:
      - name: Ranker
        num_replicas: 3
        user_config: {greeting: "grüß dich"}
"""
fuzz = settings(
    derandomize=True, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck)
)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text, group=ServeConfig):
        path = (tmp_path / "serve.yaml").relative_to(tmp_path)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_options(path, group)

    return read


@pytest.fixture
def refusal(read):
    def refusal(text):
        with pytest.raises(ConfigError) as caught:
            read(text)
        return str(caught.value)

    return refusal


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.rstrip(),
        f"%YAML 1.1\n---\n{CLEAN}...\n",
        f"---\n# nothing\n---\n{CLEAN}---\n",
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(read, saved):
    assert read(saved) == read(CLEAN)
    assert read(saved).applications[0].deployments[0].user_config == {"greeting": "grüß dich"}


def test_anchors_under_x_keys_merge_with_own_keys_first(read):
    config = read(
        "x-small: &small {num_replicas: 2, max_ongoing_requests: 1}\n"
        "x-big: &big {num_replicas: 9, max_queued_requests: 7}\n"
        "applications:\n"
        "- import_path: a:b\n"
        "  deployments:\n"
        "  - {name: A, max_ongoing_requests: 4, <<: [*small, *big]}\n"
    )
    assert config.applications[0].deployments[0].model_dump() == {
        "name": "A",
        "num_replicas": 2,
        "max_ongoing_requests": 4,
        "max_queued_requests": 7,
    }


def test_scalars_mean_what_their_writer_meant(read):
    (app,) = read(
        "applications:\n"
        "- import_path: a:b\n"
        "  args: {day: 2024-05-17, rate: 1e-3, on: no, text: 'no', big: 1_000, at: 12:30}\n"
        "  runtime_env: {env_vars: {VERSION: 1.10, PIN: 007, DEBUG: True}}\n"
    ).applications
    expected = {"day": "2024-05-17", "rate": 0.001, "on": False, "text": "no", "big": 1000}
    assert app.args == expected | {"at": "12:30"}
    assert app.runtime_env.env_vars == {"VERSION": "1.10", "PIN": "007", "DEBUG": "True"}


def test_a_cluster_file_reads_the_same_way(read):
    config = read("node_types:\n  cpu: {resources: {CPU: 4}, max_nodes: 3}\n", ClusterConfig)
    assert config.node_types["cpu"].max_nodes == 3


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("num_replicas", "num_replica", 11, "Ranker: unknown option 'num_replica'. Did you mean"),
        ("num_replicas: 3", "rolling_update_percentage: 20%", 11, "20% is written 0.2"),
        ("num_replicas: 3", "name: Other", 11, "'name' is already set on line 10"),
        ("    import_path: shop:app\n", "", 4, "'import_path' is required"),
        ("  port", "\tport", 2, "no tab"),
        ("applications:", "---\napplications:", 4, "second document"),
        ("9000", "!!python/object/apply:os.getpid []", 2, "tags are not supported"),
        ("9000", "&loop [*loop]", 2, "no finished &anchor"),
        ("9000", "{{ port }}", 2, "a key should be text"),
        ("port: 9000", "<<: 3", 2, "merges a mapping"),
        ("9000", "\x07", 2, "control character"),
        ("shop:app", "shop: app", 5, "not valid YAML"),
        (CLEAN, "# nothing yet\n", 1, "empty"),
        (CLEAN, "- a\n", 1, "mapping of options"),
    ],
)
def test_a_fault_names_its_line_and_cause(refusal, old, new, line, words):
    message = refusal(CLEAN.replace(old, new))
    assert message.startswith(f"serve.yaml:{line}: ")
    assert words in message


def test_an_anchor_may_be_defined_again_without_a_warning_that_quotes_the_line(read, recwarn):
    text = CLEAN.replace("TOKEN: hunter2", "A: &v one\n        B: &v hunter2\n        C: *v")
    assert read(text).applications[0].runtime_env.env_vars["C"] == "hunter2"
    assert not recwarn


def test_a_fault_in_an_aliased_item_is_on_the_line_of_the_alias(refusal):
    message = refusal("x-app: &app {name: shop}\napplications:\n- import_path: a:b\n- *app\n")
    assert message == "serve.yaml:4: application shop: 'import_path' is required."


def test_a_legacy_encoding_is_refused_rather_than_misread(refusal):
    assert refusal(CLEAN.encode("latin-1")).startswith("serve.yaml:12: this is not UTF-8")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: cannot read"):
        read_options(tmp_path / "gone.yaml", ServeConfig)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("hunter2", "*hunter2"),
        ("hunter2", "!hunter2 x"),
        ("hunter2", "!hunter2!x y"),
        ("hunter2", "[hunter2]"),
        ("hunter2", '"hunter2'),
        ("hunter2", "hunter2: x"),
        ("hunter2", "hunter2\n        TOKEN: hunter2"),
        ("TOKEN: hunter2", "- TOKEN=hunter2"),
        ("TOKEN: hunter2", "{TOKEN=hunter2}"),
        ("      env_vars", "    - env_vars"),
        ("  - name", "    name"),
    ],
)
def test_no_error_shows_the_value_of_a_variable(refusal, old, new):
    assert "hunter2" not in refusal(CLEAN.replace(old, new))


def test_input_past_a_limit_is_refused(refusal):
    assert "over 512 KiB" in refusal("#" * (yaml_file.MAX_BYTES + 1))
    assert "nest more than 50" in refusal("a: " + "[" * 200)
    chain = "".join(f"x-{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(60))
    assert "nest more than 50" in refusal("x-0: &a0 x\n" + chain)
    bomb = "".join(f"x-{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(20))
    assert "aliases expand" in refusal("x-0: &a0 x\n" + bomb)


def test_a_fault_found_later_gets_its_line(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(CLEAN)
    error = ConfigError("no deployment Ranker.", ["applications", 0, "deployments", 0, "name"])
    assert str(locate(path, error)) == f"{path}:10: no deployment Ranker."
    path.unlink()
    assert str(locate(path, error)) == f"{path}: no deployment Ranker."


tricky = st.sampled_from(["no", "On", "1e3", "1_0", "~", "<<", "a:", "0o7", ".inf", "a\n", "\x85"])
texts = st.text() | tricky
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@fuzz
@given(args=st.dictionaries(texts, json_values, max_size=3))
def test_what_is_dumped_reads_back_unchanged(read, args):
    values = {"applications": [{"import_path": "a:b", "args": args}]}
    assert repr(read(dump(values)).applications[0].args) == repr(args)


pieces = st.sampled_from(
    [*"\n\t :-[]{},&*!|>'\"%@`#?\\", "<<: ", "&a ", "*a", "!!int ", "---\n", '"\\UFFFFFFFF"']
)


@fuzz
@given(edits=st.lists(st.tuples(st.integers(0, len(CLEAN)), pieces | st.text()), max_size=4))
def test_a_damaged_file_reads_or_gets_an_error_with_a_line(read, edits):
    text = CLEAN
    for at, piece in edits:
        text = text[:at] + piece + text[at + 1 :]
    try:
        assert isinstance(read(text), ServeConfig)
    except ConfigError as error:
        assert re.match(r"serve\.yaml:\d+: ", str(error))
