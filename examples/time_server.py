"""Times any OpenAI-style chat server: one client, greedy and sampled, and then eight at once.

python examples/time_server.py http://127.0.0.1:8000/v1
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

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


def tokens_per_second(client: OpenAI, clients: int, temperature: float) -> float:
    """All the new tokens over all the time, the prompts' included."""
    model = client.models.list().data[0].id

    def ask(question: str) -> int:
        chunks = client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": question}],
            max_tokens=TOKENS,
            temperature=temperature,
            seed=1,
            stream=True,
            stream_options={"include_usage": True},
        )
        return sum(chunk.usage.completion_tokens for chunk in chunks if chunk.usage)

    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        # Each of several clients asks twice, so that the batch stays full for most of the time.
        made = sum(threads.map(ask, QUESTIONS * (1 if clients == 1 else 2)))
    return made / (time.perf_counter() - start)


if __name__ == "__main__":
    with OpenAI(base_url=sys.argv[1], api_key="none") as server:
        for clients, temperature in ((1, 0.0), (1, 0.7), (8, 0.0)):
            rate = tokens_per_second(server, clients, temperature)
            print(f"{clients} at once, temperature {temperature}: {rate:.1f} tokens/s", flush=True)
