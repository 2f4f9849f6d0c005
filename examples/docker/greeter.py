"""The application that the Dockerfile beside this file packs.

miniserve start --config serve.yaml
curl 'http://127.0.0.1:8000/greet?name=Ada'
"""

from fastapi import FastAPI

import miniserve as serve

api = FastAPI()


@serve.deployment
@serve.ingress(api)
class Greeter:
    def reconfigure(self, config: dict[str, str]) -> None:
        self.greeting = config["greeting"]

    @api.get("/greet")
    def greet(self, name: str) -> str:
        return f"{self.greeting}, {name}!"


app = Greeter.bind()
