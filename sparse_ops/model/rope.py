"""RoPE's frequencies, worked out in decimal so that no machine's `pow` or `log` has a say."""

import math
from decimal import ROUND_HALF_EVEN, Context, Decimal, localcontext
from typing import Any

import torch

from .. import BadInput
from .modules import Rotary

TURN = Decimal("6.2831853071795864769252867665590057683943387987502")


def _llama3(plain: list[Decimal], given: dict[str, Decimal]) -> list[Decimal]:
    low, high = given["low_freq_factor"], given["high_freq_factor"]
    scaled = []
    for frequency in plain:
        turns = given["original_max_position_embeddings"] * frequency / TURN
        kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
        scaled.append(frequency * (kept + (1 - kept) / given["factor"]))
    return scaled


def _yarn(plain: list[Decimal], given: dict[str, Decimal]) -> list[Decimal]:
    def index_with(turns: Decimal | int) -> Decimal:
        return len(plain) * (given["original_max_position_embeddings"] / (turns * TURN)).ln() / given["rope_theta"].ln()

    low, high = index_with(given.get("beta_fast") or 32), index_with(given.get("beta_slow") or 1)
    if given.get("truncate", 1):
        low, high = Decimal(math.floor(low)), Decimal(math.ceil(high))
    low, high = max(low, Decimal(0)), min(high, Decimal(2 * len(plain) - 1))
    ramps = (
        min(max((i - low) / ((high - low) or Decimal("0.001")), Decimal(0)), Decimal(1)) for i in range(len(plain))
    )
    return [frequency * (1 - ramp + ramp / given["factor"]) for frequency, ramp in zip(plain, ramps, strict=True)]


def _yarn_amplitude(given: dict[str, Decimal]) -> Decimal:
    def growth(weight: Decimal | int) -> Decimal:
        return 1 + weight * max(given["factor"], Decimal(1)).ln() / 10

    if "attention_factor" in given:
        return given["attention_factor"]
    if given.get("mscale") and given.get("mscale_all_dim"):
        return growth(given["mscale"]) / growth(given["mscale_all_dim"])
    return growth(1)


def make_rotary(parameters: dict[str, Any], head_dim: int, max_positions: int) -> Rotary:
    """From a config's `rope_parameters`, for the columns of a head that turn."""
    kind = parameters.get("rope_type", "default")
    divisors = parameters.get("short_factor")
    is_fixed = divisors == parameters.get("long_factor") and "attention_factor" in parameters
    if kind == "dynamic" or (kind == "longrope" and not is_fixed):  # conversion fixes the latter
        raise BadInput(f"RoPE scaling '{kind}' is unsupported: it changes earlier positions as the text grows")
    if kind not in ("default", "linear", "llama3", "yarn", "longrope"):
        raise BadInput(f"RoPE scaling '{kind}' is unsupported; default, linear, llama3, yarn and longrope work")
    given = {key: Decimal(value) for key, value in parameters.items() if isinstance(value, int | float)}
    if given.get("partial_rotary_factor", 1) != 1:
        raise BadInput("a partial_rotary_factor is unsupported")
    try:
        with localcontext(Context(prec=50, rounding=ROUND_HALF_EVEN)):
            log_base = given["rope_theta"].ln()
            frequencies, amplitude = [(-log_base * i / head_dim).exp() for i in range(0, head_dim, 2)], Decimal(1)
            if kind == "linear":
                frequencies = [frequency / given["factor"] for frequency in frequencies]
            elif kind == "llama3":
                frequencies = _llama3(frequencies, given)
            elif kind == "longrope":
                frequencies = [x / Decimal(by) for x, by in zip(frequencies, divisors or (), strict=True)]
                amplitude = given["attention_factor"]
            elif kind == "yarn":
                given.setdefault("factor", max_positions / given["original_max_position_embeddings"])
                frequencies, amplitude = _yarn(frequencies, given), _yarn_amplitude(given)
    except (KeyError, ArithmeticError, TypeError, ValueError) as error:
        raise BadInput(f"the RoPE settings {parameters} are incomplete or out of range ({error!r})") from error
    return Rotary(*(torch.tensor([float(x) for x in xs], dtype=torch.float32) for xs in (frequencies, [amplitude])))
