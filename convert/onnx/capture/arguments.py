"""What a capture fixes about a call: all but the tensors in it."""

import inspect
import pickle
import reprlib
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from ....sparse_ops import BadInput

Call = tuple[tuple[Any, ...], dict[str, Any]]  # args and kwargs


def bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise BadInput(f"the arguments do not fit the module's forward: {error}") from error


def plain(call: Call) -> Call:
    """With a dictionary for each argument that is a tokenizer's result, which torch cannot take apart."""

    def own(x: Any) -> Any:
        return dict(x) if isinstance(x, UserDict) else x

    return tuple(map(own, call[0])), {name: own(x) for name, x in call[1].items()}


def rearranged(x: Any) -> Any:
    """With lists for tuples, tuples for lists, and each dictionary backwards."""
    if type(x) in (list, tuple):
        return (tuple if type(x) is list else list)(map(rearranged, x))
    return {key: rearranged(x[key]) for key in reversed(x)} if type(x) is dict else x


def _in_order(x: Any) -> Any:
    """The same for any such arrangement."""
    if type(x) in (list, tuple):
        return list(map(_in_order, x))
    return {key: _in_order(x[key]) for key in sorted(x, key=repr)} if type(x) is dict else x


def _fingerprint(x: Any) -> Any:
    """It tells True from 1 and 0.0 from -0.0, as `==` does not, and an object from what it is later changed to."""
    if isinstance(x, Tensor):
        return Tensor
    try:
        return pickle.dumps(x)
    except (pickle.PicklingError, AttributeError, TypeError):  # a lambda, say
        return type(x), x


def _shown(x: Any) -> str:
    return "a tensor" if isinstance(x, Tensor) else reprlib.repr(x)


def _with_defaults(call: inspect.BoundArguments) -> dict[str, Any]:
    """A default that holds tensors is left out, because those are constants in the graph."""
    whole = inspect.BoundArguments(call.signature, call.arguments.copy())
    whole.apply_defaults()
    return {
        name: x
        for name, x in whole.arguments.items()
        if name in call.arguments or not pytree.tree_any(lambda leaf: isinstance(leaf, Tensor), x)
    }


def _by_name(arguments: dict[str, Any]) -> dict[str, Any]:
    """The leaves, under names that do not depend on how they were passed."""
    leaves = pytree.tree_flatten_with_path(arguments)[0]
    return {".".join(str(getattr(key, "key", getattr(key, "idx", key))) for key in path): x for path, x in leaves}


class FixedArguments:
    def __init__(self, example: inspect.BoundArguments, any_arrangement: bool) -> None:
        """`any_arrangement` is for a module that treats a call and its `rearranged` form alike."""
        bare = [x.replace(annotation=x.empty) for x in example.signature.parameters.values()]  # so that it pickles
        self.signature, self.any_arrangement = inspect.Signature(bare), any_arrangement
        arguments = _with_defaults(example)
        self.nesting = self._nesting(arguments)
        self.fingerprints = {name: _fingerprint(x) for name, x in _by_name(arguments).items()}
        self.shown = {name: _shown(x) for name, x in _by_name(arguments).items()}

    def _nesting(self, arguments: dict[str, Any]) -> pytree.TreeSpec:
        return pytree.tree_structure(_in_order(arguments) if self.any_arrangement else arguments)

    def feeds(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tensors of a call that is like the example in all else."""
        arguments = _with_defaults(bind(self.signature, args, kwargs))
        given, advice = _by_name(arguments), "pass the same, or call make_reproducible again with these arguments"
        for name in given | self.fingerprints:
            if name not in given or _fingerprint(given[name]) != self.fingerprints.get(name):
                found = _shown(given[name]) if name in given else "missing"
                made = f"with {self.shown[name]}" if name in self.shown else "without it"
                raise BadInput(f"{name} is {found}, but the module was made {made}; {advice}")
        if self._nesting(arguments) != self.nesting:
            raise BadInput(f"the arguments are nested or ordered otherwise than those of the example; {advice}")
        return {name: x for name, x in given.items() if isinstance(x, Tensor)}


def tensor_names(call: inspect.BoundArguments) -> list[str]:
    """In the order of the leaves of `(call.args, call.kwargs)`."""
    return [name for name, x in _by_name(dict(call.arguments)).items() if isinstance(x, Tensor)]
