"""How much memory the machine has, and giving it back."""

import gc
import os
from pathlib import Path

from ..sparse_ops.formats.huge_pages import trim_heap

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_present() -> int:
    limit = CONTAINER_LIMIT.read_text().strip() if CONTAINER_LIMIT.exists() else ""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(physical, int(limit)) if limit.isdigit() else physical


def release_memory() -> None:
    gc.collect()
    trim_heap()
