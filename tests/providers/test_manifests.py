import sys

import pytest
from lightkube import codecs
from ruamel.yaml import YAML

from miniserve.cli.manifests import manifests
from miniserve.config import ClusterConfig
from miniserve.config.yaml_file import read_options
from miniserve.exceptions import ConfigError
from miniserve.providers import create_provider
from miniserve.providers.manifests import worker_pod

CLUSTER = """\
provider: kubernetes
name: models
namespace: serving
image: registry.example/models:1
pod_spec: {imagePullSecrets: [{name: registry}], securityContext: {runAsUser: 7}}
container_spec: {env: [{name: MODE, value: "on"}]}
node_types:
  gpu:
    resources: {CPU: 1.5, GPU: 2, memory: 8000000000}
    max_nodes: 4
    node_selector: {pool: a100}
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "cluster.yaml").write_text(CLUSTER)
    return path


@pytest.fixture
def printed(file, capsys):
    def by_kind(**flags):
        manifests(file, **flags)
        text = capsys.readouterr().out
        assert all(item.metadata.namespace == "serving" for item in codecs.load_all_yaml(text))
        return {item["kind"]: item for item in YAML(typ="safe").load_all(text)}

    return by_kind


def test_the_token_is_given_or_new_and_only_in_the_secret(printed, monkeypatch):
    monkeypatch.delenv("MINISERVE_TOKEN", raising=False)
    assert printed()["Secret"]["stringData"] != printed()["Secret"]["stringData"]
    monkeypatch.setenv("MINISERVE_TOKEN", "0123456789012345")
    objects = printed()
    assert objects.pop("Secret")["stringData"] == {"token": "0123456789012345"}
    assert "0123456789012345" not in repr(objects)
    assert printed(secret=False) == objects


def test_the_head_reads_the_same_options_and_restarts_when_they_change(printed, file):
    config, before = read_options(file, ClusterConfig), printed()
    file.write_text(before["ConfigMap"]["data"]["cluster.yaml"])
    assert read_options(file, ClusterConfig) == config
    file.write_text(CLUSTER + "idle_timeout_s: 5\n")
    assert printed()["StatefulSet"]["spec"]["template"] != before["StatefulSet"]["spec"]["template"]


def test_a_worker_asks_for_its_types_resources_and_has_the_users_additions(file):
    spec = worker_pod(read_options(file, ClusterConfig), "gpu-1", "gpu", "uid")["spec"]
    [container] = spec["containers"]
    assert container["resources"] == {
        "requests": {"cpu": "1500m", "memory": "8000000000"},
        "limits": {"nvidia.com/gpu": "2"},
    }
    assert container["args"][:2] == ["worker", "--address=models-head.serving.svc:8265"]
    assert {"MINISERVE_TOKEN", "MODE"} <= {entry["name"] for entry in container["env"]}
    assert spec["nodeSelector"] == {"pool": "a100"}
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    assert spec["securityContext"]["runAsUser"] == 7 and spec["securityContext"]["runAsNonRoot"]


def test_a_file_for_another_provider_is_refused_at_its_line(file):
    file.write_text(CLUSTER.replace("kubernetes", "local"))
    with pytest.raises(ConfigError, match=r"cluster.yaml:1: .*provider: kubernetes"):
        manifests(file)


def test_a_size_that_kubernetes_would_refuse_is_refused_first(file):
    with pytest.raises(ConfigError, match="such as 10Gi, got '10 GB'"):
        manifests(file, storage="10 GB")


def test_a_missing_extra_is_named(file, monkeypatch):
    monkeypatch.delitem(sys.modules, "miniserve.providers.kubernetes", raising=False)
    monkeypatch.setitem(sys.modules, "lightkube", None)
    with pytest.raises(ConfigError, match="`kubernetes` extra"):
        create_provider(read_options(file, ClusterConfig), None)
