"""`make demo`: serve hello.py, and watch it scale up, update and scale down under load."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

MINISERVE = [sys.executable, "-m", "miniserve"]


def heading(text: str, command: str = "") -> None:
    print(f"\n== {text}" + (f"\n$ miniserve {command}" if command else ""), flush=True)


def wait_for(condition) -> dict:
    """Poll until the Greeter deployment satisfies the condition, and return the whole status."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        asked = subprocess.run([*MINISERVE, "status", "--json"], capture_output=True)
        status = json.loads(asked.stdout or '{"applications": {}}')
        app = status["applications"].get("default")
        if app and app["status"] == "RUNNING" and condition(app["deployments"]["Greeter"]):
            return status
        time.sleep(0.3)
    sys.exit("The demo is stuck.")


def show_answer(url: str) -> None:
    with urllib.request.urlopen(url) as response:
        print(f"$ curl '{url}'\n{response.read().decode()}", flush=True)


def tour(app: Path) -> int:
    status = wait_for(lambda greeter: True)
    url = f"http://127.0.0.1:{status['http_options']['port']}/?name=world"

    heading("No replica runs yet. The first request starts one.")
    show_answer(url)

    heading("Forty clients arrive.", f"load '{url}' --concurrency 40 --duration 10")
    load = subprocess.Popen([*MINISERVE, "load", url, "--concurrency", "40", "--duration", "10"])
    wait_for(lambda greeter: sum(one["state"] == "RUNNING" for one in greeter["replicas"]) >= 3)

    heading("Meanwhile the greeting is edited, and deployed.", "deploy hello.py")
    app.write_text(app.read_text().replace('"Hello"', '"Bonjour"'))
    subprocess.run([*MINISERVE, "deploy", app], check=True, stdout=subprocess.DEVNULL)
    show_answer(url)
    heading("The load goes on.", "status")
    subprocess.run([*MINISERVE, "status"], check=True)
    failed = load.wait()

    heading("The clients have left, so the replicas stop.")
    wait_for(lambda greeter: not greeter["replicas"])
    return failed


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MINISERVE_HOME=f"{folder}/home", MINISERVE_ADDRESS="")
        app = Path(folder, "hello.py")
        app.write_text(Path(__file__).with_name("hello.py").read_text())
        heading("Serve the example.", "run hello.py")
        server = subprocess.Popen([*MINISERVE, "run", app, "--port", "0", "--admin-port", "0"])
        try:
            return tour(app)
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()


if __name__ == "__main__":
    sys.exit(main())
