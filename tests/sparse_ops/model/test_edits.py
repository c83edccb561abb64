"""A stored tensor that was edited is checked before it is used, however the edit was made."""

import copy
import io

import pytest
import torch
from helpers import assert_same, tiny
from torch import nn
from transformers import DynamicCache

from samebits.convert import SamebitsForCausalLM
from samebits.convert.checkpoint.assemble import named_tensors
from samebits.convert.synthetic import seeded_layer, seeded_model
from samebits.sparse_ops import BadInput, Reference, seeded, use_backend
from samebits.verify import get_hash

IDS, X = seeded.integers((1, 5), 64, 0), seeded.uniform((3, 48), 0)
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def original():
    return seeded_model(tiny(), 0.5)


@pytest.fixture
def model(original):
    """One that has run, and so has a recorded program."""
    (model := copy.deepcopy(original))(IDS)
    return model


def afresh(model):
    return SamebitsForCausalLM(model.config, {name: x.clone() for name, x in named_tensors(model).items()})


OVERFLOWS = {
    "in place": lambda a: a.values.fill_(32767),
    "a view": lambda a: a.values[:9].fill_(32767),
    "data": lambda a: a.values.data[:9].fill_(32767),
    "new data": lambda a: setattr(a.values, "data", torch.full_like(a.values, 32767)),
    "swapped": lambda a: torch.utils.swap_tensors(a.values, torch.full_like(a.values, 32767)),
    "a new tensor": lambda a: setattr(a, "values", torch.full_like(a.values, 32767)),
    "the state dict": lambda a: a.state_dict()["values"].data.fill_(32767),
}
RUNS = {
    "recorded": lambda m: m(IDS),
    "generate": lambda m: m.generate(IDS, max_new_tokens=2),
    "by module": lambda m: m(IDS, past_key_values=DynamicCache()),
    "the layer": lambda m: m.get_submodule(UP)(X),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("edit", OVERFLOWS)
def test_an_overflow_is_refused(model, edit, run):
    OVERFLOWS[edit](model.get_submodule(UP).a)
    for _ in range(2):
        with pytest.raises(BadInput, match="could overflow"):
            RUNS[run](model)


@pytest.mark.parametrize("edit", OVERFLOWS)
def test_inference_mode_hides_no_edit(edit):
    with torch.inference_mode():
        (layer := seeded_layer(80, 48, 0.5, 16, "layer"))(X)
        OVERFLOWS[edit](layer.a)
        with pytest.raises(BadInput, match="could overflow"):
            layer(X)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: m.get_submodule(UP).a.mask[0].zero_(), f"{UP}.a: values is"),
        (lambda m: m.get_submodule(UP).b.scales.fill_(torch.nan), "scales holds NaN"),
        (lambda m: setattr(m.get_submodule(UP), "bias", torch.zeros(81)), "bias is"),
        (lambda m: setattr(m.model.norm.weight, "data", m.model.norm.weight.double()), "model.norm: weight is"),
        (lambda m: m.model.norm.eps.zero_(), "epsilon"),
        (lambda m: m.model.rotary_emb.frequencies.fill_(torch.inf), "frequencies holds"),
    ],
)
def test_other_tensors_are_checked(model, edit, message):
    edit(model)
    with pytest.raises(BadInput, match=message):
        model(IDS)


def test_numpy_cannot_write(model):
    with pytest.raises(ValueError, match="read-only"):
        model.get_submodule(UP).a.values.detach().numpy()[0] = 1


def flip_rows(matrix):
    """It moves every row's first value, and keeps the bound."""
    matrix.mask.data.copy_(matrix.mask.flip(0))
    matrix.values.data.copy_(matrix.values.flip(0))


def test_a_new_pattern_is_used(model):
    before = model(IDS).logits
    flip_rows(model.get_submodule(UP).a)
    after = model(IDS).logits
    assert not torch.equal(after, before)
    with use_backend(Reference()):
        assert_same(afresh(model)(IDS).logits, after)


def test_new_code_is_run(model, monkeypatch):
    kind, before = type(mlp := model.model.layers[0].mlp), model(IDS).logits
    mlp.__class__ = type("Silent", (kind,), {"forward": lambda self, x: x * 0})
    assert not torch.equal(model(IDS).logits, before)
    mlp.__class__ = kind
    assert_same(model(IDS).logits, before)
    monkeypatch.setattr(kind, "forward", lambda self, x: x * 0)
    assert not torch.equal(model(IDS).logits, before)


def test_compiled_code_sees_edits():
    layer = seeded_layer(80, 48, 0.5, 16, "layer")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    before = compiled(X)
    flip_rows(layer.a)
    after = compiled(X)
    assert not torch.equal(after, before)
    assert_same(after, layer(X))
    layer.a.values.fill_(32767)
    with pytest.raises(BadInput, match="could overflow"):
        compiled(X)


def test_an_edit_during_generate_is_refused(model):
    def edit(ids, scores):
        model.get_submodule(UP).a.values.fill_(32767)
        return scores

    with pytest.raises(BadInput, match="while `generate` was running"):
        model.generate(IDS, max_new_tokens=3, logits_processor=[edit])


def test_a_hook_added_during_generate_runs(model):
    seen = []

    def add(ids, scores):
        if ids.shape[1] == 6:
            model.model.norm.register_forward_hook(lambda *_: seen.append(1))
        return scores

    model.generate(IDS, max_new_tokens=4, min_new_tokens=4, logits_processor=[add])
    assert len(seen) == 2


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state[f"{UP}.a.values"].fill_(32767), "could overflow"),
        (lambda state: state.update({f"{UP}.a.values": state[f"{UP}.a.values"] / 2}), "must be torch.int16"),
        (lambda state: state["model.norm.weight"].fill_(torch.nan), "NaN"),
        (lambda state: state.update({"model.norm.weight": torch.ones(3)}), r"must be torch.float32 \[48\]"),
        (lambda state: state.update({f"{UP}.weight": torch.ones(80, 48)}), "float weight"),
        (lambda state: state.update(other=torch.ones(1)), "model lacks: other"),
        (lambda state: state.pop("model.norm.eps"), "lacks model.norm.eps"),
    ],
)
def test_a_refused_state_dict_changes_nothing(model, spoil, message, assign):
    digest, logits = get_hash(model), model(IDS).logits
    state = {name: -x if name.endswith("values") else x.clone() for name, x in model.state_dict().items()}
    spoil(state)
    with pytest.raises(BadInput, match=message):
        model.load_state_dict(state, assign=assign)
    assert get_hash(model) == digest
    assert_same(model(IDS).logits, logits)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_of_another_sparsity(model, assign):
    other = seeded_model(tiny(), 0.4)
    torch.save(other.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    assert get_hash(model) == get_hash(other)
    assert_same(model(IDS).logits, other(IDS).logits)


def test_a_layer_inside_a_foreign_module_checks_its_state():
    outer = nn.Sequential(seeded_layer(80, 48, None, 16, "layer"))
    with pytest.raises(BadInput, match="could overflow"):
        outer.load_state_dict(outer.state_dict() | {"0.matrix.values": torch.full((80, 48), 32767).short()})
    assert outer(X).isfinite().all()


def test_a_bias_that_is_added_is_hashed(model):
    digest = get_hash(model)
    model.get_submodule(UP).bias = torch.ones(80)
    assert get_hash(model) != digest
