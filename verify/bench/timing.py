"""A benchmark's rows, its clock, and the machine's own limit."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

OURS = "samebits"


@dataclass(frozen=True)
class Timing:
    work: str  # a layer, `decode` or `prefill`
    tokens: int  # in one call
    runner: str
    seconds: float  # for one call
    weight_bytes: int  # that one call reads
    speedup: float | None = None  # on our rows: over `against`
    against: str | None = None

    @property
    def gigabytes_per_second(self) -> float:
        return self.weight_bytes / self.seconds / 1e9


def with_speedup(ours: Timing, peers: Sequence[Timing]) -> Timing:
    """Against the fastest of `peers`."""
    if not peers:
        return ours
    best = min(peers, key=lambda peer: peer.seconds)
    return replace(ours, speedup=best.seconds / ours.seconds, against=best.runner)


def _cache_bytes() -> int:
    """All the last-level caches together, or a generous guess."""
    caches = {}
    for index in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3"):
        caches[(index / "shared_cpu_list").read_text()] = int((index / "size").read_text().strip("K\n")) << 10
    return sum(caches.values()) or 64 << 20


def rotation_bytes() -> int:
    """How much to read before a weight is met again, for it to come from memory."""
    return max(256 << 20, 4 * _cache_bytes())


def take_turns(contestants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each one's median. They alternate, so that a noisy moment falls on all alike."""
    seen: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, measure in contestants.items():
            seen[name].append(measure())
    return {name: statistics.median(seconds) for name, seconds in seen.items()}


def clock(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def memory_bandwidth() -> float:
    """GB/s of the faster of torch's sum and dot product, over far more than the cache."""
    data = torch.ones(2, rotation_bytes() // 4)
    calls = (data.sum, lambda: data[0].dot(data[1]))
    return data.nbytes / min(clock(call) for call in calls for _ in range(5)) / 1e9


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()
