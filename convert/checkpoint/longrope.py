"""longrope has two lists of factors, and transformers changes from one to the other as a text grows.

That would make a token's logits depend on the tokens after it. So a conversion fixes one list, for a stated context.
"""

import copy
from decimal import Context, Decimal, localcontext
from typing import Any

from ...sparse_ops import BadInput
from .layout import ORIGINAL_CONTEXT, fixed_context


def has_two_lists(stock: Any) -> bool:
    rope = stock.rope_parameters or {}
    is_fixed = rope.get("short_factor") == rope.get("long_factor") and rope.get("attention_factor") is not None
    return rope.get("rope_type") == "longrope" and not is_fixed


def with_fixed_rope(stock: Any, context: int | None) -> Any:
    """A config with the factors that transformers has at that length: by default, the short ones, as far as they go."""
    if not has_two_lists(stock):
        if context not in (None, fixed_context(stock)):
            raise BadInput(
                "--max_context chooses between longrope's two lists of factors, and this model has no such choice"
            )
        return stock
    rope, longest = dict(stock.rope_parameters), stock.max_position_embeddings
    if type(original := rope.get(ORIGINAL_CONTEXT)) is not int or original < 2:
        raise BadInput(f"longrope's {ORIGINAL_CONTEXT} is {original!r}; it must be a number of tokens")
    if context is not None and (type(context) is not int or not 0 < context <= longest):
        raise BadInput(f"--max_context is {context!r}; it must be from 1 to the model's {longest} tokens")
    context, factor = context or min(original, longest), rope.get("factor") or longest / original
    chosen = rope.get("long_factor" if context > original else "short_factor")
    if (amplitude := rope.get("attention_factor")) is None:  # in decimal, so that no machine's `log` has a say
        with localcontext(Context(prec=50)):
            amplitude = float((1 + Decimal(max(factor, 1)).ln() / Decimal(original).ln()).sqrt())
    fixed = copy.deepcopy(stock)
    rope |= {"short_factor": chosen, "long_factor": chosen, "factor": factor, "attention_factor": amplitude}
    fixed.rope_parameters, fixed.max_position_embeddings, fixed.longrope_context = rope, context, context
    return fixed
