"""The hashes of varied specs. If one changes, an upgrade restarts or reconfigures replicas."""

import json

from tests.released.private import AppSpec, DeploymentSpec, ReplicaConfig

SOURCE = {"folder": "/srv/example", "archive": "a" * 64, "import_path": "main:app"}
DEPLOYMENTS = {
    "defaults": {},
    "imported": {"source": SOURCE},
    "other cwd and sys_path": {"source": SOURCE | {"cwd": "/srv", "sys_path": ["/srv/lib"]}},
    "other folder": {"source": SOURCE | {"folder": "/srv/other"}},
    "working_dir": {"source": SOURCE | {"is_working_dir": True}},
    "moved working_dir": {"source": SOURCE | {"is_working_dir": True, "folder": "/srv/other"}},
    "args": {"source": SOURCE | {"args": {"b": [1, 2.5, None], "a": {"é": True}}}},
    "environment": {"source": SOURCE | {"env_vars": {"MODE": "fast"}, "pip": ["numpy==2.0"]}},
    "callees": {"callees": ["Second", "First"]},
    "pickled": {"pickled": "b" * 64},
    "pickled code": {"pickled": "b" * 64, "pickled_code": "0123456789abcdef"},
    "restarted": {"restarts": 2},
    "batched": {"largest_batch": 8, "can_reconfigure": True},
    "named": {"config": {"name": "Other"}},
    "empty reservation": {"config": {"ray_actor_options": {}}},
    "cpus": {"config": {"ray_actor_options": {"num_cpus": 1}}},
    "reservation": {
        "config": {"ray_actor_options": {"num_gpus": 0.5, "memory": 1000, "resources": {"a": 2}}}
    },
    "own environment": {"config": {"ray_actor_options": {"runtime_env": {"env_vars": {"A": "1"}}}}},
    "autoscaled": {"config": {"autoscaling_config": {"min_replicas": 0, "max_replicas": 4}}},
    "options that change in place": {
        "config": {
            "num_replicas": 3,
            "user_config": {"threshold": 0.5},
            "max_ongoing_requests": 7,
            "max_queued_requests": 9,
            "health_check_period_s": 1,
            "health_check_timeout_s": 2,
            "graceful_shutdown_timeout_s": 3,
            "logging_config": {"log_level": "DEBUG"},
        }
    },
}
REPLICA = {"max_ongoing_requests": 5, "health_check_period_s": 10, "health_check_timeout_s": 30}
REPLICA_CONFIGS = {
    "plain": {},
    "more slots": {"max_ongoing_requests": 6},
    "health checks": {"health_check_period_s": 0.5, "health_check_timeout_s": 1},
    "user_config": {"user_config": {"b": [1, 2.5], "a": "é"}},
    "empty user_config": {"user_config": {}},
    "default logging": {"logging_config": {}},
    "logging": {"logging_config": {"log_level": "DEBUG", "encoding": "JSON"}},
}


def versions():
    facts = {}
    for case, fields in DEPLOYMENTS.items():
        spec = DeploymentSpec.model_validate_json(json.dumps({"name": "Model"} | fields))
        spec = spec.with_version(spec.restarts)
        facts[f"deployment: {case}"] = spec.version
        callees = [DeploymentSpec(name=name).with_version(0) for name in spec.callees]
        app = AppSpec(name="app", deployments=[*callees, spec])
        facts[f"application: {case}"] = app.version
        facts[f"identity: {case}"] = app.identity
    for case, fields in REPLICA_CONFIGS.items():
        config = ReplicaConfig.model_validate_json(json.dumps(REPLICA | fields))
        facts[f"replica config: {case}"] = config.id
    return facts
