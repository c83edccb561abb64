"""One quantised layer's tensors, and the ways of packing bits that several libraries share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....sparse_ops import BadInput
from ....sparse_ops.formats.codes import Codes, spread
from ....sparse_ops.formats.packed import row_chunks
from ..weights import Readers

Settings = Mapping[str, Any]  # a config's `quantization_config`
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
WORDS = (torch.int32, torch.uint32, torch.int16, torch.int8)
WIDENED = "widened, since no kernel reads their codes: layers of FP8 E5M2"
E2M1 = [sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


@dataclass
class Parts:
    layer: str
    m: int
    n: int
    readers: Readers  # by their names within the layer
    notes: list[str]  # the whole model's
    taken: set[str] = field(default_factory=set)

    def __contains__(self, part: str) -> bool:
        return part in self.readers

    def take(self, part: str, dtypes: tuple[torch.dtype, ...] | None, *shape: int | None) -> Tensor:
        """Any size fits a None, and any shape fits if none is given."""
        if part not in self.readers:
            raise BadInput(f"the tensor {self.layer}.{part} is missing")
        self.taken.add(part)
        x = self.readers[part]()
        fits = not shape or (x.ndim == len(shape) and all(a in (None, b) for a, b in zip(shape, x.shape, strict=True)))
        if not fits or not x.numel() or (dtypes and x.dtype not in dtypes):
            sizes = f" of the shape [{', '.join('any' if a is None else str(a) for a in shape)}]" if shape else ""
            raise self.wrong(part, x, f"the config implies {' or '.join(map(str, dtypes or ['a tensor']))}{sizes}")
        return x

    def wrong(self, part: str, x: Tensor, why: str) -> BadInput:
        return BadInput(f"{self.layer}.{part} is {x.dtype} {list(x.shape)}, but {why}")

    def unquantised(self, scale: str) -> Tensor:
        """A layer that was left as it was. `scale` is what it would have if not."""
        if (weight := self.take("weight", None)).dtype not in FLOATS:
            raise BadInput(
                f"the tensor {self.layer}.{scale} is missing, without which its {weight.dtype} weight means nothing"
            )
        return weight


def whole_number(settings: Settings, key: str, least: int = 1, most: int = 2**20) -> int:
    if type(value := settings.get(key)) is not int or not least <= value <= most:
        raise BadInput(f"the quantisation setting {key} is {value!r}; it must be from {least} to {most}")
    return value


def one_of(settings: Settings, key: str, *known: Any) -> Any:
    """The first is the default."""
    value = known[0] if settings.get(key) is None else settings[key]
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise BadInput(
            f"the quantisation setting {key} = {value!r} is unsupported; it must be {' or '.join(map(repr, known))}"
        )
    return value


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count], from rows that are one stream of bits, lowest first."""
    stream, codes = words.contiguous().view(torch.uint8), torch.empty(len(words), count, dtype=torch.uint8)
    if stream.shape[1] * 8 < count * bits:
        raise BadInput(f"a row of {stream.shape[1]} bytes cannot hold {count} codes of {bits} bits")
    for rows in row_chunks(len(words), count):
        eights = pad(stream[rows], (0, -stream.shape[1] % bits)).unflatten(1, (-1, bits))  # eight codes to each
        fields = []
        for byte, shift in (divmod(i * bits, 8) for i in range(8)):
            low = eights[..., byte] >> shift
            fields.append(low | eights[..., byte + 1] << 8 - shift if shift + bits > 8 else low)
        codes[rows] = (torch.stack(fields, 2) & 2**bits - 1).flatten(1)[:, :count]
    return codes


def powers_of_two(exponents: Tensor) -> Tensor:
    """From E8M0, in which 127 stands for 1."""
    return exponents.view(torch.float8_e8m0fnu).float()


def fp4_codes(packed: Tensor, columns: int, group: int, steps: Tensor) -> Codes:
    return Codes(unpack_bits(packed, 4, columns), 4, group, steps[:, None], levels=steps.new_tensor(E2M1))


def fp8_codes(parts: Parts, values: Tensor, group: int, steps: Tensor) -> Codes | Tensor:
    if values.dtype == torch.float8_e4m3fn:
        return Codes.of_fp8(values, group, steps)
    if WIDENED not in parts.notes:
        parts.notes.append(WIDENED)
    return values.float() * spread(steps.float(), group, values.shape[1])


def block_steps(parts: Parts, part: str, steps: Tensor, block: Any) -> tuple[int, Tensor]:
    """The group, and each row's steps, from those of blocks of rows and columns. The last blocks may overhang."""
    if not isinstance(block, list | tuple) or [type(x) is int and x > 0 for x in block] != [True, True]:
        raise BadInput(f"the size of a block is {block!r}; it must be two positive numbers")
    if list(steps.shape) != (shape := [-(-parts.m // block[0]), -(-parts.n // block[1])]):
        raise parts.wrong(part, steps, f"blocks of {block[0]}×{block[1]} need {shape}")
    return block[1], steps[torch.arange(parts.m) // block[0]]
