"""longrope has two lists of factors, and transformers changes from one to the other as a text grows.

That would make a token's logits depend on the tokens after it. So a conversion fixes one list, for a stated context.
"""

import copy
from collections.abc import Mapping
from decimal import Context, Decimal, localcontext
from typing import Any

from ...sparse_ops import BadInput
from .layout import ORIGINAL_CONTEXT, fixed_context


def has_two_lists(stock: Any) -> bool:
    rope = stock.rope_parameters or {}
    return rope.get("rope_type") == "longrope" and rope.get("short_factor") != rope.get("long_factor")


def _original(rope: Mapping[str, Any]) -> int:
    if type(original := rope.get(ORIGINAL_CONTEXT)) is not int or original < 2:
        raise BadInput(f"longrope's {ORIGINAL_CONTEXT} is {original!r}; it must be a number of tokens")
    return original


def implied_amplitude(rope: Mapping[str, Any], longest: int) -> float:
    """Where no attention_factor is given. In decimal, so that no machine's `log` has a say."""
    factor = rope.get("factor") or longest / _original(rope)
    with localcontext(Context(prec=50)):
        return float((1 + Decimal(max(factor, 1)).ln() / Decimal(_original(rope)).ln()).sqrt())


def with_fixed_rope(stock: Any, context: int | None) -> Any:
    """A config with the factors that transformers has at that length: by default, the short ones, as far as they go."""
    if not has_two_lists(stock) and context not in (None, fixed_context(stock)):
        if fixed_context(stock):
            raise BadInput(
                "its longrope factors were fixed when it was converted; give --max_context the original model"
            )
        raise BadInput("--max_context chooses between longrope's two lists of factors, which this model does not have")
    rope, longest = dict(stock.rope_parameters or {}), stock.max_position_embeddings
    if rope.get("rope_type") != "longrope":
        return stock
    fixed = copy.deepcopy(stock)
    if rope.get("attention_factor") is None:
        rope["attention_factor"] = implied_amplitude(rope, longest)
    if has_two_lists(stock):
        if context is not None and (type(context) is not int or not 0 < context <= longest):
            raise BadInput(f"--max_context is {context!r}; it must be from 1 to the model's {longest} tokens")
        fixed.longrope_context = context = context or min(_original(rope), longest)
        rope["short_factor"] = rope["long_factor"] = rope.get(
            "long_factor" if context > _original(rope) else "short_factor"
        )
    fixed.rope_parameters = rope | {"factor": rope.get("factor") or longest / _original(rope)}
    return fixed
