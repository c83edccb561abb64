import pytest
import torch
from triton_backend import needs_gpu

from samebits.convert.compress.selection import largest, nth_smallest
from samebits.sparse_ops import seeded

TIED = (seeded.uniform((300, 200), 0) * 500).round()


@pytest.mark.parametrize("n", [1, 2, 30_000, 59_999, 60_000])
def test_nth_smallest_is_kthvalue(n):
    x = TIED.abs().flatten()
    x[:2] = torch.tensor([torch.nan, torch.inf])
    torch.testing.assert_close(nth_smallest(x, n), x.kthvalue(n).values, rtol=0, atol=0, equal_nan=True)


@needs_gpu
@pytest.mark.parametrize("count", [0, 1, 30_000, 60_000])
def test_a_gpu_keeps_the_same_entries(count):
    assert torch.equal(largest(TIED.cuda().T, count).cpu(), largest(TIED.T, count))
