"""What Prometheus scrapes. No label holds anything that a caller wrote."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ...sparse_ops.engine.scheduler import Scheduler

SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
COUNTS = {
    "steps": "Steps of the engine",
    "prompt_tokens": "Tokens of prompts",
    "cached_tokens": "Tokens of prompts that the prefix cache had",
    "new_tokens": "Tokens generated",
    "guesses": "Tokens guessed ahead",
    "right_guesses": "Guesses that the sampler then picked",
    "preemptions": "Times that a sequence had to wait again for lack of cache",
}


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler, self.registry = scheduler, CollectorRegistry()
        self.responses = Counter("samebits_responses", "By HTTP status", ["status"], registry=self.registry)
        self.cancelled = Counter("samebits_cancelled", "Sequences whose client left", registry=self.registry)
        self.first_token, self.duration = (
            Histogram(f"samebits_{name}_seconds", f"From the queue to {end}", buckets=SECONDS, registry=self.registry)
            for name, end in (("first_token", "the first token"), ("answer", "the last token"))
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler, pool = self.scheduler, self.scheduler.pool
        for name, count in asdict(scheduler.counts).items():
            yield CounterMetricFamily(f"samebits_{name}", COUNTS[name], count)
        yield GaugeMetricFamily("samebits_running", "Sequences in the batch", len(scheduler.running))
        yield GaugeMetricFamily("samebits_waiting", "Sequences in the queue", len(scheduler.waiting))
        used, budget = pool.cache.pages_in_use * scheduler.page_bytes, pool.budget * scheduler.page_bytes
        yield GaugeMetricFamily("samebits_cache_bytes", "In use, prefixes that await reuse included", used)
        yield GaugeMetricFamily("samebits_cache_budget_bytes", "The most that the cache takes", budget)
