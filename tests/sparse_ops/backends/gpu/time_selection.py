"""Times three ways to find the threshold of a factor's mask on a GPU, at the sizes that `compress` meets."""

from functools import partial

import torch

from samebits.convert.compress.selection import nth_smallest
from samebits.verify.bench.timing import clock

WAYS = {
    "topk (ours)": nth_smallest,
    "kthvalue": lambda x, n: x.kthvalue(n).values,
    "sort": lambda x, n: x.sort().values[n - 1],
}


def threshold(way, x):
    """Of a mask that keeps a quarter. Reading it waits for the GPU."""
    return float(way(x, len(x) * 3 // 4))


torch.manual_seed(0)
for rows, columns in [(576, 576), (2048, 2048), (4096, 4096), (11008, 4096)]:
    sizes, found = torch.randn(rows * columns, device="cuda").abs(), {}
    for name, way in WAYS.items():
        torch.cuda.reset_peak_memory_stats()
        found[name] = threshold(way, sizes)
        megabytes = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 1e6
        seconds = min(clock(partial(threshold, way, sizes)) for _ in range(5))
        print(f"{rows:>5}×{columns:<4}  {name:<11} {seconds * 1e3:9.2f} ms {megabytes:7.0f} MB")
    assert len(set(found.values())) == 1, found
