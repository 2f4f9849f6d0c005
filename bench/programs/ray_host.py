"""One Ray instance. It serves the app whose name it last read, and says so in a file."""

import os
import sys
from pathlib import Path

import deployments
import ray
from ray import serve

port = int(sys.argv[1])
ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=os.environ["HOME"])
quiet = {"enable_access_log": False, "log_level": "WARNING"}
serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=quiet)
for name in map(str.strip, sys.stdin):
    serve.delete("default")
    serve.run(getattr(deployments, name), logging_config=quiet)
    Path.home().joinpath("serving").write_text(name)
