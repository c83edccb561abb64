"""One model in training: its loss on each step's batch, its update, and its state."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...sparse_ops import BadInput, seeded, use_backend
from ...sparse_ops.backends.training import NO_EXPERTS, Training
from ...sparse_ops.batch import Batch
from ...sparse_ops.formats import Int8
from ...sparse_ops.general import layers
from ...sparse_ops.general.optimisers import LAMB, clip_grad_norm_, norm
from ...sparse_ops.model.matrix import Matrix
from ..checkpoint.assemble import named_tensors
from ..hf import SamebitsForCausalLM
from .settings import OPTIMIZERS, Settings

BETAS = 0.9, 0.99


def training_backend(model: SamebitsForCausalLM, device: torch.device) -> Training:
    return Training(((name, x.packed) for name, x in model.named_modules() if isinstance(x, Matrix)), device)


def training_logits(model: SamebitsForCausalLM, backend: Training, ids: Tensor) -> Tensor:
    """From the same decoder that inference runs."""
    with use_backend(backend):
        return model.model.logits(model.lm_head, model.model(ids, Batch(torch.arange(ids.shape[1])[None]))).x


def batch_for(step: int, ids: Tensor, settings: Settings) -> Tensor:
    """[batch, context + 1]. The text is cut into windows, and each pass over them has its own order."""
    windows, rows = ids.unfold(0, settings.context + 1, settings.context), []
    for count in range(step * settings.batch, (step + 1) * settings.batch):
        epoch, place = divmod(count, len(windows))
        order = np.argsort(seeded.random_bits(len(windows), f"{settings.seed}/order/{epoch}"), kind="stable")
        rows.append(windows[order[place]])
    return torch.stack(rows)


class Trainer:
    def __init__(
        self,
        model: SamebitsForCausalLM,
        teacher: SamebitsForCausalLM | None,
        ids: Tensor,
        settings: Settings,
        device: torch.device,
    ) -> None:
        self.model, self.teacher, self.ids, self.settings = model, teacher, ids, settings
        if model.model.architecture.stacks:
            raise BadInput(NO_EXPERTS)
        if any(isinstance(x.packed, Int8) for x in model.modules() if isinstance(x, Matrix)):
            raise BadInput(
                "the checkpoint holds low-bit codes, which have no gradient, and training only their scales gains "
                "nothing; fine-tune the base model and `quantize` it again, or give your text as --calibration"
            )
        self.backend = training_backend(model, device)
        self.values = {name: factor.values for name, factor in self.backend.factors.items()}
        if not self.values:
            raise BadInput("the checkpoint has no sparse layer, so there is nothing to train; `compress` makes them")
        # The factors' sizes differ a hundredfold. LAMB allows for that by itself.
        kind = OPTIMIZERS[settings.optimizer]
        groups = [
            {"params": [x], "size": 1.0 if kind is LAMB else norm([x]) / math.sqrt(max(1, len(x)))}
            for x in self.values.values()
        ]
        self.optimizer = kind(groups, betas=BETAS, weight_decay=0.0)

    def loss(self, step: int) -> Tensor:
        """Cross-entropy against the next token, or against the teacher's probabilities."""
        batch, device = batch_for(step, self.ids, self.settings), self.backend.device
        target = batch[:, 1:].to(device)
        if self.teacher is not None:
            target = layers.softmax(self.teacher.logits(batch[:, :-1]))
        self.backend.use_dropout(self.settings.dropout, f"{self.settings.seed}/dropout/{step}")
        return layers.cross_entropy(training_logits(self.model, self.backend, batch[:, :-1]), target)

    def differentiate(self, step: int) -> tuple[float, float]:
        """The loss, and the gradient's norm before it was clipped."""
        with torch.enable_grad():
            (loss := self.loss(step)).backward()
        return float(loss.detach()), clip_grad_norm_(self.values.values(), self.settings.clip)

    def update(self, step: int) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.rate(step) * group["size"]
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"values": self.copy_values(), "moments": self.optimizer.state_dict()["state"]}

    def copy_values(self) -> dict[str, Tensor]:
        return {name: x.detach().to("cpu", copy=True) for name, x in self.values.items()}

    @torch.no_grad()
    def set_values(self, values: dict[str, Tensor]) -> None:
        for name, x in self.values.items():
            x.copy_(values[name])

    def restore(self, state: dict[str, Any]) -> None:
        self.set_values(state["values"])
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["moments"]})

    def tensors(self) -> dict[str, Tensor]:
        """The checkpoint's, with the factors quantised as they now stand."""
        tensors = named_tensors(self.model)
        for name, factor in self.backend.factors.items():
            tensors |= named_tensors(Matrix(factor.packed()), name)
        return tensors
