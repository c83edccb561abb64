"""What all our modules share: they keep their types, and no tensor gets into them unchecked."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..devices import find_device
from ..errors import BadInput, about
from .watched import Snapshot

Tensors = Mapping[str, Any]  # a module's own, by their local names
# People edit these on transformers' modules. Ours have none, so to set one would change nothing.
STOCK_SETTINGS = {
    "act_fn",
    "scaling",
    "is_causal",
    "sliding_window",
    "variance_epsilon",
    "inv_freq",
    "attention_scaling",
    "attn_logit_softcapping",
    "use_rope",
    "embed_scale",
    "embedding_multiplier",
    "residual_multiplier",
    "top_k",
    "norm_topk_prob",
}


class Exact(nn.Module):
    """Moves between devices like any module, but keeps its types: `.half()` would change the bits."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in STOCK_SETTINGS:
            raise BadInput(f"no kernel reads {name}; change the base model's config, and convert it again")
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(move, recurse)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Refuses a device that is absent or cannot be exact, before anything has moved."""
        for device in (*args[:1], kwargs.get("device")):
            if isinstance(device, str | torch.device) and str(device) != "meta":
                find_device(device)
        return super().to(*args, **kwargs)

    def load_state_dict(self, state_dict: Tensors, strict: bool = True, assign: bool = False) -> Any:
        """Checks everything first. torch alone would write what fits, and then raise."""
        held = self.state_dict()
        for name, module in self.named_modules(remove_duplicate=False):
            if isinstance(module, Checked):
                module.incoming(state_dict, name and f"{name}.", assign)
            elif unfit := [key for key in _own_names(module, name) if not _fits(state_dict, held, key)]:
                raise BadInput(f"the state dict's {unfit[0]} is not a tensor of shape {list(held[unfit[0]].shape)}")
        if strict and (odd := held.keys() ^ state_dict.keys()):
            side = "lacks" if min(odd) in held else "has a tensor that the model lacks:"
            raise BadInput(f"the state dict {side} {min(odd)}")
        return super().load_state_dict(state_dict, strict, assign)


def _own_names(module: nn.Module, name: str) -> list[str]:
    return [key for key, _ in (*module.named_parameters(name, False), *module.named_buffers(name, False))]


def _fits(given: Tensors, held: Tensors, key: str) -> bool:
    return key not in given or key not in held or getattr(given[key], "shape", None) == held[key].shape


class Checked(Exact):
    """A module with tensors of its own. After an edit they are checked again, before they are next used."""

    _checked: Snapshot | None = None

    def check_tensors(self, tensors: Tensors) -> Any:
        """Raises `BadInput` unless the module could run on these."""
        raise NotImplementedError

    def _tensors(self) -> dict[str, Any]:
        return self._buffers | self._parameters

    def _note_checked(self) -> None:
        self._checked = Snapshot([self._buffers, self._parameters])

    def _check_again(self) -> None:
        self.check_tensors(self._tensors())
        self._note_checked()

    def check_edits(self) -> None:
        if not torch.compiler.is_compiling() and (self._checked is None or self._checked.is_stale()):
            self._check_again()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_checked": None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self._checked is not None and self._checked.is_stale():
            self._checked = None  # it holds the tensors that have moved
        return self

    def incoming(self, state_dict: Tensors, prefix: str, assign: bool) -> Tensors:
        """The module's tensors as the state dict would leave them, checked."""
        tensors = self._tensors()
        with about(f"the state dict's {prefix.rstrip('.') or 'layer'}"):
            if f"{prefix}weight" in state_dict and "weight" not in tensors:
                raise BadInput("it has a float weight, but this layer stores integers; convert the float model instead")
            for name, old in tensors.items():
                if old is None or (new := state_dict.get(prefix + name, old)) is old:
                    continue
                if not isinstance(new, Tensor) or new.is_meta or new.layout != torch.strided:
                    raise BadInput(f"{name} is not a plain tensor")
                is_cast = new.is_floating_point() and old.is_floating_point() and not assign
                tensors[name] = new.detach().to(old.dtype if is_cast else new.dtype)
            self.check_tensors(tensors)
        return tensors

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        """torch comes straight here when the module sits inside one that is not ours."""
        self._make_room(self.incoming(state_dict, prefix, metadata.get("assign_to_params_buffers", False)))
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def _make_room(self, tensors: Tensors) -> None:
        """For a module whose tensors may change their size."""
