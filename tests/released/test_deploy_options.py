"""This command line and `serve.run` do not let a released head ignore a canary or a check."""

from tests.released import release

SOURCE = """
    @serve.deployment
    def model():
        return {answer!r}

    app = model.bind()
"""


def test_a_released_head_gets_plain_deploys_and_no_canary_or_check(instance, released):
    instance.start(env=release.environment(released))
    instance.deploy(SOURCE.format(answer="one"))

    for flags in (["--canary", "10"], ["--check", "true"]):
        refused = instance.deploy(SOURCE.format(answer="two"), *flags, code=1)
        assert "runs an earlier release" in refused.stderr
    script = instance.script(
        "serve.run(serve.deployment(name='x')(dict).bind(), canary=10)", code=1
    )
    assert "runs an earlier release" in script.stderr
    assert instance.get().text == "one"

    deployed = instance.cli("deploy", "main:app", "--message", "a note")
    assert "keeps no --message" in deployed.stderr
    assert "rolled back if two of its replicas fail" in deployed.stdout
    assert instance.get().text == "two"
