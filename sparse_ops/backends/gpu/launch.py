"""Starts a kernel with the options that keep it exact."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: bool = triton.knobs.runtime.interpret  # as it was when the kernels were defined


def _mend_interpreter() -> None:
    """Triton 3.6 takes a loop's bound as `int` of a vector of one, which recent NumPy refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda x: int(x.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index_too


if INTERPRETED and triton.__version__.startswith("3.6."):
    _mend_interpreter()


@cache
def overlaps(device: torch.device) -> bool:
    """From Hopper on, a kernel can start, and fetch weights, while the one ahead of it still runs."""
    return not INTERPRETED and torch.cuda.get_device_capability(device) >= (9, 0)


@cache
def shared_bytes(device: torch.device) -> int:
    """The most that one program can have."""
    return 0 if INTERPRETED else torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore


def launch(kernel: Any, grid: tuple[int, ...], /, *arguments: Any, **options: Any) -> None:
    """On the device of the first argument."""
    overlap = overlaps(arguments[0].device)
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, OVERLAP=overlap, launch_pdl=overlap, enable_fp_fusion=False, **options)


@triton.jit
def await_turn(OVERLAP: tl.constexpr) -> None:
    """Every kernel calls this before it writes anything, or reads what another kernel wrote."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(start: tl.tensor, size: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Asks for `size` bytes to be brought to the L2 cache. Both are multiples of 16."""
    if OVERLAP:
        tl.inline_asm_elementwise(
            """{ .reg .pred first; mov.u32 $0, %tid.x; setp.eq.u32 first, $0, 0; setp.gt.and.s32 first, $2, 0, first;
            @first cp.async.bulk.prefetch.L2.global [$1], $2; }""",
            "=&r,l,r",
            [start, size],
            tl.int32,
            is_pure=False,
            pack=1,
        )
