"""One error lists every problem of a file, and none that only follows from another."""

import re

import pytest

from miniserve.config import ServeConfig
from miniserve.config.errors import MAX_PROBLEMS
from miniserve.config.yaml_file import read_options
from miniserve.exceptions import ConfigError

# Each line that has a problem ends with some words of its message.
WRONG = """\
target_capacity: 150                      # less than or equal to 100
controller_options:                       # no option 'controller_options'
  num_cpus: 3
http_options:
  port: 70000                             # port should be less
  ssl_certfile: cert.pem                  # give both
logging_config: {log_level: LOUD}         # log_level should be
applications:
  - name: shop
    import_pth: shop:app                  # Did you mean 'import_path'
    runtime_env:
      working_dir: [a, b]                 # should be a valid string
      conda: env.yaml                     # no option 'conda'
    deployments:
      - name: Ranker
        max_ongoing_requests: 0           # greater than or equal to 1
        num_replicas: 2                   # fixes the count
        autoscaling_config: {max_replicas: 3}
        user_config: 1
        user_config: 2                    # already set on line 19
      - name: Ranker                      # listed twice
        ray_actor_options:
          num_gpus: 1.5                   # must be whole
          runtime_env: {working_dir: .}   # belongs in the application's
      - name: Misspelt
        autoscaling_config:
          min_replicas: 2
          max_replica: 4                  # Did you mean 'max_replicas'
          target_wait_s: 1                # selects the target policy
          upscale_delay_s: 1
      - name: Mistyped
        autoscaling_config:
          min_replicas: 2
          max_replicas: many              # valid integer
  - name: shop                            # two applications have the name
    route_prefix: /second
    import_path: shop:app
  - name: third                           # 'import_path' is required
    route_prefix: /second                 # two applications have the route_prefix
"""

WRONG_FOR_THE_CODE = """\
applications:
  - name: one
    route_prefix: /one
    import_path: plain:app
    deployments:
      - name: Plian                       # Did you mean 'Plain'
      - name: Plain
        user_config: {a: 1}               # `reconfigure`
  - name: two
    route_prefix: /two
    import_path: broken:app               # ZeroDivisionError
  - name: three
    import_path: absent:app               # no module 'absent'
"""


def assert_lists_the_marked_problems(message, text):
    _, *parts = re.split(r"^(?:Error: )?\S*serve\.yaml:(\d+): ", message, flags=re.M)
    found = list(zip(map(int, parts[::2]), parts[1::2], strict=True))
    marked = {n: line.partition("# ")[2] for n, line in enumerate(text.splitlines(), 1)}
    assert [line for line, _ in found] == [line for line in marked if marked[line]], message
    for line, problem in found:
        assert marked[line] in problem


def test_every_problem_is_listed_once_with_its_line(tmp_path):
    path = tmp_path / "serve.yaml"
    path.write_text(WRONG)
    with pytest.raises(ConfigError) as raised:
        read_options(path, ServeConfig)
    assert_lists_the_marked_problems(str(raised.value), WRONG)


def test_every_problem_that_needs_the_code_is_listed_with_its_line(shared):
    shared.write("plain.py", "app = serve.deployment(lambda: 1, name='Plain').bind()")
    shared.write("broken.py", "1 / 0")
    shared.write("serve.yaml", WRONG_FOR_THE_CODE)
    said = shared.cli("deploy", "serve.yaml", code=2).stderr
    assert_lists_the_marked_problems(said, WRONG_FOR_THE_CODE)


def test_the_rest_api_lists_every_problem(shared):
    body = {"grpc_options": {}, "target_capacity": -1, "applications": [{"route_prefix": "a"}]}
    reply = shared.admin("/api/serve/applications/", "PUT", body)
    assert (reply.status, len(reply.text.splitlines())) == (400, 3)


def test_the_list_has_a_limit():
    with pytest.raises(ConfigError) as raised:
        ServeConfig.parse({f"key{number}": 1 for number in range(10_000)})
    *listed, last = raised.value.problems
    assert len(listed) == MAX_PROBLEMS and "only the first" in str(last)
