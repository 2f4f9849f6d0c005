"""A unit converter whose ingress is a FastAPI app. The API's documentation is served at /docs.

miniserve run examples/fastapi_app.py
curl localhost:8000/convert -H 'content-type: application/json' -d '{"value": 2, "unit": "mi"}'
"""

from fastapi import FastAPI, HTTPException, WebSocket
from pydantic import BaseModel

import miniserve as serve

api = FastAPI(title="Lengths")


class Length(BaseModel):
    value: float
    unit: str


@serve.deployment(num_replicas=2)
@serve.ingress(api)
class Converter:
    def __init__(self, metres: dict[str, float]):
        self.metres = metres

    @api.get("/units")
    def units(self) -> list[str]:
        return sorted(self.metres)

    @api.post("/convert")
    async def convert(self, length: Length, to: str = "m") -> Length:
        if unknown := {length.unit, to} - self.metres.keys():
            raise HTTPException(404, f"Unknown unit: {min(unknown)}")
        return Length(value=length.value * self.metres[length.unit] / self.metres[to], unit=to)

    @api.websocket("/live")
    async def live(self, socket: WebSocket):
        await socket.accept()
        async for text in socket.iter_text():
            converted = await self.convert(Length.model_validate_json(text))
            await socket.send_text(converted.model_dump_json())


app = Converter.bind({"m": 1, "km": 1000, "ft": 0.3048, "mi": 1609.344})
