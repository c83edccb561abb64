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


def rotation_bytes(device: torch.device) -> int:
    """How much to read before a weight is met again, for it to come from memory."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else _cache_bytes()
    return max(256 << 20, 4 * cache)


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


def gpu_clock(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """A function that gives the seconds of one of `calls`. They run as a CUDA graph, so Python's share is left out."""
    graph = torch.cuda.CUDAGraph()
    for call in calls:
        call()
    with torch.cuda.graph(graph):
        for call in calls:
            call()

    def measure() -> float:  # it holds `calls`, and so their tensors
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # the GPU is busy by the time that the timed replay is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / len(calls)

    return measure


def memory_bandwidth(device: torch.device) -> float:
    """GB/s of the faster of torch's sum and dot product, over far more than the cache."""
    data = torch.ones(2, rotation_bytes(device) // 4, device=device)
    calls = (data.sum, lambda: data[0].dot(data[1]))
    if data.is_cuda:
        return data.nbytes / min(gpu_clock([call] * 8)() for call in calls) / 1e9
    return data.nbytes / min(clock(call) for call in calls for _ in range(5)) / 1e9


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.machine()
