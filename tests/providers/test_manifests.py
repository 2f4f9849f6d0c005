import re
import sys

import pytest
from lightkube import codecs
from ruamel.yaml import YAML

from miniserve.app.archive import MAX_WORKING_DIR_BYTES
from miniserve.cli.manifests import manifests
from miniserve.config import ClusterConfig, ServeConfig
from miniserve.config.yaml_file import read_options
from miniserve.controller.rollout.history import KEPT_DEPLOYS
from miniserve.exceptions import ConfigError
from miniserve.providers import create_provider
from miniserve.providers.manifests import is_outdated, worker_pod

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


SERVE = """\
http_options: {host: 0.0.0.0, port: 9000, request_timeout_s: 30}
applications:
  - {name: a, import_path: "main:app", args: {answer: "n", version: "1.10"}}
"""


@pytest.fixture
def serve_file(tmp_path):
    (path := tmp_path / "serve.yaml").write_text(SERVE)
    return path


def head_container(objects):
    return objects["StatefulSet"]["spec"]["template"]["spec"]["containers"][0]


def pod_from(file, text):
    file.write_text(text)
    return worker_pod(read_options(file, ClusterConfig), "gpu-1", "gpu", "uid")


def test_manifests_with_a_config_hold_its_apps_and_are_the_same_at_each_run(printed, serve_file):
    objects = printed(config=serve_file)
    assert printed(config=serve_file) == objects
    assert "stringData" not in objects["Secret"]
    assert "--config=/etc/miniserve/serve.yaml" in head_container(objects)["args"]
    expected = read_options(serve_file, ServeConfig).applications
    serve_file.write_text(objects["ConfigMap"]["data"]["serve.yaml"])
    served = read_options(serve_file, ServeConfig)
    assert served.applications == expected
    assert served.http_options.model_dump() == {"request_timeout_s": 30}

    serve_file.write_text(SERVE.replace("1.10", "2"))
    assert printed(config=serve_file)["StatefulSet"] == objects["StatefulSet"]


def test_a_config_needs_no_cluster_file(serve_file, capsys):
    manifests(config=serve_file, image="models:2", namespace="serving")
    objects = {item["kind"]: item for item in YAML(typ="safe").load_all(capsys.readouterr().out)}
    assert head_container(objects)["image"] == "models:2"
    with pytest.raises(ConfigError, match="give a cluster file, or --config"):
        manifests()


def test_a_config_that_the_probes_could_not_reach_is_refused_at_its_line(printed, serve_file):
    serve_file.write_text(SERVE + "proxy_location: Disabled\n")
    with pytest.raises(ConfigError, match=r"serve.yaml:4: .*leave out proxy_location"):
        printed(config=serve_file)


def test_an_existing_secret_is_used_by_the_head_and_the_workers(printed, file, serve_file):
    objects = printed(config=serve_file, existing_secret="from-vault")
    assert "Secret" not in objects and "secrets" not in repr(objects["Role"])
    worker = pod_from(file, objects["ConfigMap"]["data"]["cluster.yaml"])["spec"]["containers"][0]
    for container in (head_container(objects), worker):
        (token,) = [one for one in container["env"] if one["name"] == "MINISERVE_TOKEN"]
        assert token["valueFrom"]["secretKeyRef"] == {"name": "from-vault", "key": "token"}


def test_a_node_type_has_its_own_tolerations_runtime_class_and_limits(file):
    more = """\
    tolerations: [{key: nvidia.com/gpu, operator: Exists}]
    runtime_class_name: nvidia
    gpu_resource: nvidia.com/mig-1g.10gb
    limits: {memory: 16Gi, cpu: 2}
"""
    spec = pod_from(file, CLUSTER + more)["spec"]
    assert spec["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    assert spec["runtimeClassName"] == "nvidia"
    limits = spec["containers"][0]["resources"]["limits"]
    assert limits == {"nvidia.com/mig-1g.10gb": "2", "memory": "16Gi", "cpu": "2"}
    with pytest.raises(ConfigError, match=r"cluster.yaml:12: .*such as 2, 500m or 8Gi"):
        pod_from(file, CLUSTER + "    limits: {memory: 16 GB}\n")


def test_shared_memory_is_mounted_once(file):
    own = "container_spec: {volumeMounts: [{name: mine, mountPath: /dev/shm}]}"
    for text in (CLUSTER, re.sub("container_spec: .*", own, CLUSTER)):
        mounts = pod_from(file, text)["spec"]["containers"][0]["volumeMounts"]
        assert [mount["mountPath"] for mount in mounts].count("/dev/shm") == 1


@pytest.mark.parametrize("mode", ["0440", "0o440", "288"])
def test_a_file_mode_means_what_it_does_to_kubectl(file, mode):
    volume = f"pod_spec: {{volumes: [{{name: v, secret: {{secretName: s, defaultMode: {mode}}}}}]}}"
    spec = pod_from(file, re.sub("pod_spec: .*", volume, CLUSTER))["spec"]
    assert spec["volumes"][-1]["secret"]["defaultMode"] == 0o440


def test_the_drain_fits_into_the_grace_period_of_the_pod(file):
    text = re.sub("pod_spec: .*", "pod_spec: {terminationGracePeriodSeconds: 600}", CLUSTER)
    assert "--drain-timeout=597" in pod_from(file, text)["spec"]["containers"][0]["args"]


def test_the_default_volume_holds_a_full_history_of_the_largest_working_dir_and_all_logs(printed):
    (claim,) = printed()["StatefulSet"]["spec"]["volumeClaimTemplates"]
    size = int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) * 2**30
    assert size > (KEPT_DEPLOYS + 2) * MAX_WORKING_DIR_BYTES + 500 * 10 * 2**20


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("max_nodes: 4", "max_nodes: 9", False),
        ("models:1", "models:2", True),
        ("pool: a100", "pool: h100", True),
        ("  gpu:", "  renamed:", True),
    ],
)
def test_a_pod_is_outdated_if_it_would_now_be_made_differently(file, old, new, expected):
    labels = pod_from(file, CLUSTER)["metadata"]["labels"]
    file.write_text(CLUSTER.replace(old, new))
    assert is_outdated(read_options(file, ClusterConfig), labels) == expected
