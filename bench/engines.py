"""llama.cpp behind miniserve: its tokens a second, and what affinity saves. It needs llama-server.

    python bench/engines.py [tokens] [affinity]

With no name it runs both. It fails if either misses its bound.
"""

import json
import random
import re
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

sys.path.insert(0, str(Path(__file__).parents[1]))
from bench.cases import run_cases
from tests.support import language_model

CHAT = "/v1/chat/completions"
WORDS = ["the", "old", "light", "keeper", "saw", "storms", "ships", "fog", "and", "nights"]
CONVERSATIONS = 8
TURNS = 4


def serve(instance, replicas, **flags):
    loading = {"model_id": "smol", "model_source": "smol.gguf"}
    language_model.write_gguf(instance.folder / "smol.gguf")
    model = {"model_loading_config": loading, "engine_kwargs": {"threads": 1, **flags}}
    model["deployment_config"] = {"num_replicas": replicas}
    app = {"import_path": "miniserve.llm:build_openai_app", "args": {"llm_configs": [model]}}
    instance.run(instance.write("serve.yaml", json.dumps({"applications": [app]})))


def tokens(instance):
    """One engine process, asked directly and through the OpenAI endpoint in turn."""
    serve(instance, 1, max_model_len=512)
    port = re.search(r"--port (\d+)", instance.cli("logs", "--tail", 10_000).stdout)[1]
    body = {"model": "smol", "messages": [{"role": "user", "content": "Tell a story."}]}
    body |= {"stream": True, "max_tokens": 64, "ignore_eos": True, "temperature": 0}
    body["stream_options"] = {"include_usage": True}

    def rate(url, clients):
        flags = ("-d", json.dumps(body), "-c", clients, "-n", clients, "--json")
        return json.loads(instance.cli("load", url + CHAT, *flags).stdout)["tokens_per_s"]

    ratios = []
    for clients in (1, 4):
        urls = (f"http://127.0.0.1:{port}", instance.url)
        pairs = [[rate(url, clients) for url in urls] for _ in range(5)]
        ratios.append(statistics.median(through / direct for direct, through in pairs))
        alone = statistics.median(direct for direct, _ in pairs)
        print(
            f"{clients} streams: {alone:.1f} tokens a second alone, {ratios[-1]:.1%} of it through"
        )
    return min(ratios) >= 0.95


def affinity(instance):
    """Each engine can cache five conversations. A new session for each request undoes affinity."""
    serve(instance, 2, parallel=5, max_model_len=1024, cache_ram=0, slot_prompt_similarity=0.5)
    chance = random.Random(1)
    client = httpx.Client(base_url=instance.url, timeout=120)

    def ask(messages, has_affinity):
        body = {"model": "smol", "messages": messages, "stream": True, "max_tokens": 4}
        headers = {} if has_affinity else {"x-session-id": str(chance.random())}
        began = time.monotonic()
        with client.stream("POST", CHAT, json=body, headers=headers) as reply:
            events = [(time.monotonic(), line) for line in reply.iter_lines() if "{" in line]
        first_at = next(at for at, line in events if '"content":"' in line)
        timings = json.loads(events[-1][1].removeprefix("data: "))["timings"]
        messages.append({"role": "assistant", "content": "I see."})
        messages.append({"role": "user", "content": "And then?"})
        return first_at - began, timings["cache_n"] > timings["prompt_n"]

    def median_wait(has_affinity):
        openings = [" ".join(chance.choices(WORDS, k=400)) for _ in range(CONVERSATIONS)]
        conversations = [[{"role": "user", "content": text}] for text in openings]
        waits = []
        with ThreadPoolExecutor(2) as clients:
            for _ in range(TURNS):
                waits += clients.map(ask, conversations, [has_affinity] * CONVERSATIONS)
        seconds, hits = zip(*waits, strict=True)
        print(f"{sum(hits)} of {len(hits)} requests found their conversation in the cache")
        return statistics.median(seconds)

    without, with_it = median_wait(False), median_wait(True)
    print(f"median time to first token: {with_it:.2f} s with affinity, {without:.2f} s without")
    return with_it <= without / 2


if __name__ == "__main__":
    run_cases(__doc__, tokens, affinity)
