"""Importable deployments, which `serve.run` stores by name."""

import miniserve as serve


@serve.deployment(user_config={"greeting": "Hello"})
class Greeter:
    def reconfigure(self, config):
        self.greeting = config["greeting"]

    def greet(self, name):
        return f"{self.greeting}, {name}"


@serve.deployment
class Front:
    def __init__(self, greeter, name):
        self.greeter = greeter
        self.name = name

    async def __call__(self):
        return await self.greeter.greet.remote(self.name)


app = Front.bind(Greeter.bind(), name="world")
