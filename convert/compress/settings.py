"""What a compression is asked to do."""

from dataclasses import dataclass
from typing import ClassVar

from ...sparse_ops import BadInput
from ..calibration.tokens import check_amount


@dataclass(frozen=True)
class Settings:
    SPREAD: ClassVar[int] = 1

    sparsity: float = 0.5  # 1 − both factors' non-zeros over m·n, over all the layers that are compressed
    blocks: tuple[int, ...] | None = None  # None for all
    samples: int = 32
    context: int = 512  # tokens in a sample
    seed: int = 0  # of the text that the model writes for itself
    published: bool = False  # the paper's method, without our additions

    def __post_init__(self) -> None:
        if not 0 < self.sparsity <= 0.95:
            raise BadInput(f"the sparsity is {self.sparsity}; it must be above 0 and at most 0.95")
        check_amount(self)

    def chosen_blocks(self, depth: int) -> list[int]:
        chosen = sorted(set(range(depth) if self.blocks is None else self.blocks))
        if not chosen or chosen[0] < 0 or chosen[-1] >= depth:
            raise BadInput(f"the blocks to compress must be some of the model's, which are 0 to {depth - 1}")
        return chosen
