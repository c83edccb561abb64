"""Times OpenAI-style chat servers: one client, greedy and sampled, and then eight at once.

python examples/time_server.py http://127.0.0.1:8000/v1 http://127.0.0.1:8080/v1
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from openai import OpenAI

QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that checks whether a number is prime.",
    "Give me five tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
    "What are the differences between TCP and UDP?",
    "Write a polite email that asks my landlord to mend the heating.",
    "How do I make pancakes?",
    "Summarise the causes of the First World War.",
)
TOKENS = 128


def ask(server: OpenAI, model: str, temperature: float, question: str) -> int:
    chunks = server.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": question}],
        max_tokens=TOKENS,
        temperature=temperature,
        seed=1,
        stream=True,
        stream_options={"include_usage": True},
    )
    return sum(chunk.usage.completion_tokens for chunk in chunks if chunk.usage)


def rates(servers: list[OpenAI], temperature: float, turns: list[tuple[str, ...]]) -> list[float]:
    """New tokens over all the time, the prompts' included. Servers take turns, so that noise falls on all alike."""
    made, seconds = [0] * len(servers), [0.0] * len(servers)
    for questions in turns:
        for index, server in enumerate(servers):
            one = partial(ask, server, server.models.list().data[0].id, temperature)
            start = time.perf_counter()
            with ThreadPoolExecutor(len(questions)) as clients:
                made[index] += sum(clients.map(one, questions))
            seconds[index] += time.perf_counter() - start
    return [tokens / time for tokens, time in zip(made, seconds, strict=True)]


if __name__ == "__main__":
    servers, alone = [OpenAI(base_url=url, api_key="none") for url in sys.argv[1:]], [(x,) for x in QUESTIONS]
    works = {"greedy": (0.0, alone), "temperature 0.7": (0.7, alone), "eight clients": (0.0, [QUESTIONS] * 2)}
    for name, work in works.items():
        print(f"{name}:", *(f"{rate:.1f}" for rate in rates(servers, *work)), "tokens/s", flush=True)
