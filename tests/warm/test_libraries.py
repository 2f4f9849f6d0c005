"""The default: libraries are imported once, and their template lives as long as it is of use."""

import json
import os
import signal

from tests.support.harness import is_alive, stays, wait_until


def test_a_library_is_imported_once_for_the_launch_and_all_later_versions(app):
    app.install()
    app.serve("import APP_lib\nrecord('APP-module')", answer="1", num_replicas=2)
    assert (len(app.records("module")), len(app.records("constructed"))) == (3, 2)
    app.serve(answer="2")
    assert app.value() == 2
    app.instance.cli("rollback", app.name)
    assert app.value() == 1
    assert app.imports() == 1

    (template,) = wait_until(app.templates)
    assert template["libraries"] == [f"{app.name}_lib"]
    assert template["memory_bytes"] > 1_000_000
    warm_start = app.warm_start()
    assert (warm_start["last_start"], warm_start["note"]) == ("libraries", "")
    assert warm_start["cold_startup_s"] - warm_start["startup_s"] > 0.5
    assert template["id"] in app.instance.cli("status").stdout


def test_an_import_in_the_constructor_is_learned_from_the_first_replica(app):
    app.install()
    app.install(name="late")
    app.serve(init="import APP_late")
    wait_until(lambda: len(app.templates()) == 2)
    app.replace_replica()
    app.serve(init="import APP_late", answer="2")
    assert (app.imports(), app.imports("late")) == (1, 2)


def test_a_library_that_imports_its_parts_as_it_is_used_has_them_in_the_template(app):
    app.install("def load():\n    import APP_part", seconds=0)
    app.install(name="part")
    app.serve(init="APP_lib.load()")
    wait_until(app.templates)
    app.replace_replica()
    assert app.imports("part") == 2
    assert len(app.records("constructed")) == 2


def test_an_application_from_a_script_gets_a_template(app):
    app.install()
    app.instance.script(f"""
        @serve.deployment
        class Model:
            def __init__(self):
                import {app.name}_lib

            def __call__(self):
                return [0, 0]

        serve.run(Model.bind(), name="{app.name}", route_prefix="/{app.name}")
    """)
    wait_until(app.templates)
    app.replace_replica()
    assert (app.imports(), app.warm_start()["last_start"]) == (2, "libraries")


def test_a_template_outlives_the_versions_of_a_working_dir_and_has_their_variables(app):
    app.install("LEVEL = os.environ['LEVEL']")
    folder = app.instance.folder / f"{app.name}-dir"
    folder.mkdir()
    for version, level in [("1", "a"), ("2", "a"), ("3", "b")]:
        (folder / "data").write_text(version)
        (folder / "code_of_app.py").write_text(
            f"import miniserve, {app.name}_lib as lib\n"
            "answer = lambda: [0, open('data').read() + lib.LEVEL]\n"
            "app = miniserve.deployment(answer, name='A').bind()"
        )
        runtime_env = {"working_dir": str(folder), "env_vars": {"LEVEL": level}}
        app.deploy_file(import_path="code_of_app:app", runtime_env=runtime_env)
        assert app.value() == version + level
    assert app.imports() == 2


def test_a_slow_module_of_the_users_is_imported_once_at_the_launch(app):
    top = """
        import logging
        record("APP-module", os.getpid())
        time.sleep(0.6)
        logging.getLogger("own").info("loaded at the import")
    """
    app.serve(top, answer="serve.get_replica_context().replica_tag")
    (replica,) = app.replicas()
    assert app.records("module") == [str(replica["pid"])]
    assert app.value() == replica["replica_id"]
    assert "INFO loaded at the import" in app.instance.cli("logs", replica["replica_id"]).stdout


def test_a_builder_without_the_replicas_variables_does_not_become_it(app):
    top = """
        time.sleep(0.6)
        THREADS = os.environ.get("OMP_NUM_THREADS")
        record("APP-module", os.getpid())
    """
    app.serve(top, answer="THREADS", ray_actor_options={"num_cpus": 0.5})
    assert app.value() == "1"
    builder, _ = app.records("module")
    wait_until(lambda: not is_alive(int(builder)))


def test_a_small_application_keeps_no_template(app):
    before = set(app.instance.processes())
    app.install(seconds=0)
    app.serve()
    wait_until(lambda: set(app.instance.processes()) - before == set(app.pids()))
    app.replace_replica()
    assert (app.templates(), app.imports(), app.warm_start()["last_start"]) == ([], 2, "off")


def test_off_imports_in_every_replica_and_keeps_no_template(app):
    app.install()
    app.serve(warm_start="off")
    app.replace_replica()
    assert app.imports() == 3
    wait_until(lambda: not app.templates())
    app.serve(warm_start="off", answer="2")
    assert app.imports() == 5


def test_the_death_of_a_template_harms_no_replica(app):
    app.install()
    app.serve()
    (template,) = wait_until(app.templates)
    pids = app.pids()
    with app.traffic() as traffic:
        os.kill(template["pid"], signal.SIGKILL)
        wait_until(lambda: not app.templates())
        traffic.wait_for_more()
    assert not traffic.failures
    assert app.pids() == pids

    app.replace_replica()
    assert "killed by signal 9" in json.dumps(app.instance.events()[-5:])
    assert (app.imports(), app.warm_start()["last_start"]) == (2, "libraries")


def test_a_template_stays_at_zero_replicas_for_keep_warm_s_which_changes_in_place(app):
    app.install()
    scaling = {"min_replicas": 0, "downscale_delay_s": 0.2}
    app.serve(autoscaling_config=scaling)
    app.value()
    wait_until(lambda: not app.replicas(state=None))
    (template,) = app.templates()
    stays(app.templates, 1)
    app.deploy_file(deployments=[{"name": "Model", "keep_warm_s": 0.5}])
    wait_until(lambda: not is_alive(template["pid"]))
    wait_until(lambda: not app.templates())
    assert app.warm_start()["startup_s"] > 0.5
    assert app.value() is None


def test_deleting_an_application_drops_its_templates(app):
    app.install()
    app.serve(warm_start="model")
    templates = wait_until(lambda: len(app.templates()) == 2 and app.templates())
    app.instance.cli("delete", app.name, "-y")
    wait_until(lambda: not any(is_alive(template["pid"]) for template in templates))


def test_a_new_controller_learns_of_the_templates(app):
    app.install()
    app.serve()
    (template,) = wait_until(app.templates)
    controller = app.instance.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGKILL)
    wait_until(lambda: app.instance.status()["controller_info"]["pid"] != controller)
    assert [one["pid"] for one in wait_until(app.templates)] == [template["pid"]]


def test_the_status_suggests_a_template_of_the_model_for_a_slow_constructor(app):
    app.serve(top="", init="time.sleep(0.8)")
    assert 'With warm_start="model" it would run only once' in app.instance.cli("status").stdout


def test_an_import_error_is_the_applications_own(app):
    app.install("raise LookupError('no licence')", seconds=0)
    stderr = app.serve(code=1).stderr
    assert "LookupError: no licence" in stderr
    assert "tracking.py" not in stderr
