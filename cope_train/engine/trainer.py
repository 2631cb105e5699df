"""The model of a run: its forward passes, and its optimizer if it is trained. `fit` and `train` share it."""

import math
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_state_dict
from transformers import PreTrainedModel

from cope_data._util.files import StrPath
from cope_train.engine.lora import prepare
from cope_train.engine.models import (
    DivergedError,
    attention_for_any_length,
    load_for_inference,
    mixed_precision,
    use_bfloat16,
)
from cope_train.engine.muon import Muon, suits_muon
from cope_train.engine.ranks import Ranks
from cope_train.engine.settings import ComputeSettings, TrainerSettings
from cope_train.engine.sharding import shard, whole
from cope_train.tree.forward import Forward, Scores
from cope_train.tree.prefix_tree import Branch, MicroBatch, Span, Tree

_BLANK = MicroBatch([Branch([[0, 0]], [Span(1, 2, weight=0.0)])], tokens=0)


class ModelRunner:
    """Runs a model on this rank's device, or sharded over all ranks with FSDP."""

    def __init__(
        self, model: PreTrainedModel, settings: ComputeSettings, ranks: Ranks, like: Forward | None = None
    ) -> None:
        """`like` is the pass of another copy of the model, whose choice for or against trees is kept."""
        self.model, self.ranks = model, ranks
        self.bfloat16 = use_bfloat16(ranks.device, settings.bfloat16)
        if ranks.count == 1:  # otherwise a device only ever holds its shard
            model.to(ranks.device)
        self.forward = (
            like.for_copy(model)
            if like
            else Forward(model, per_sample=settings.per_sample, flex=settings.flex_attention)
        )

    @classmethod
    def frozen(
        cls, name: StrPath, settings: ComputeSettings, ranks: Ranks, like: Forward | None = None
    ) -> Self:
        """A model that takes no updates."""
        model = load_for_inference(name, "cpu", use_bfloat16(ranks.device, settings.bfloat16))
        runner = cls(model.requires_grad_(False), settings, ranks, like)
        runner._shard()
        return runner

    def passes(
        self, batches: Sequence[MicroBatch], temperature: float = 1.0, entropy: bool = False
    ) -> Iterator[tuple[Tree, Scores]]:
        """Run this rank's micro-batches. A pass needs all ranks, so one that has fewer runs blanks too."""
        blanks = max(self.ranks.gather([len(batches)])) - len(batches)
        for batch in [*batches, *[_BLANK] * blanks]:
            tree = Tree.of(batch.branches, self.ranks.device)
            with attention_for_any_length():  # also while the caller's backward pass runs layers again
                with mixed_precision(self.ranks.device, self.bfloat16):
                    scores = self.forward(tree, temperature, entropy)
                yield tree, scores

    def _shard(self) -> None:
        if self.ranks.count > 1:
            shard(self.forward, self.ranks, self.bfloat16)


class Trainer(ModelRunner):
    """A model in training. Call `backward` on the loss of each pass, and then `step`."""

    def __init__(
        self, model: PreTrainedModel, settings: TrainerSettings, ranks: Ranks, *, from_scratch: bool = False
    ) -> None:
        super().__init__(model, settings, ranks)
        self.adapted = prepare(model, settings.lora_rank, settings.gradient_checkpointing)
        self._shard()
        self._trained = {name: weights for name, weights in model.named_parameters() if weights.requires_grad}
        self._optimizers = _make_optimizers(self._trained, settings.weight_decay, from_scratch)
        self._loss = 0.0
        self.state()  # creates the optimizers' state, by an empty step that must not count
        for optimizer in self._optimizers:
            for state in optimizer.state.values():
                state.get("step", torch.zeros(())).zero_()

    def backward(self, loss: Tensor) -> None:
        (loss * self.ranks.count).backward()  # FSDP takes the ranks' mean, and a loss is their sum
        self._loss += loss.item()

    def step(self, lr: float, max_grad_norm: float) -> float:
        """Update the weights by the gradient gathered so far, and return its norm before clipping."""
        norm = self._clip(max_grad_norm)
        if not math.isfinite(norm + sum(self.ranks.gather([self._loss]))):
            raise DivergedError("The loss or its gradient is not finite.")
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        self.model.zero_grad()
        return norm

    def discard_gradient(self) -> float:
        """Drop the gradient gathered so far, and return its norm."""
        norm = self._clip(math.inf)
        self.model.zero_grad()
        return norm

    def state(self) -> dict[str, Tensor]:
        """The trained weights and their optimizer state, not copied: loading into them restores them."""
        weights, optimizer = get_state_dict(self.model, self._optimizers)
        return {
            f"{part}/{name}": tensor
            for name, moments in optimizer["state"].items()  # type: ignore[union-attr]
            for part, tensor in {"weights": weights[name], **moments}.items()  # type: ignore[dict-item]
        }

    def _clip(self, max_norm: float) -> float:
        return float(whole(torch.nn.utils.clip_grad_norm_(self._trained.values(), max_norm)))


def _make_optimizers(
    trained: dict[str, torch.nn.Parameter], weight_decay: float, from_scratch: bool
) -> list[torch.optim.Optimizer]:
    """AdamW. From scratch, Muon takes the layers' matrices, since it learns to copy much sooner."""
    if not from_scratch:
        return [torch.optim.AdamW(trained.values(), weight_decay=weight_decay, fused=True)]
    matrices = [weights for name, weights in trained.items() if suits_muon(name, weights)]
    rest = [weights for name, weights in trained.items() if not suits_muon(name, weights)]
    return [Muon(matrices, lr=0.0, momentum=0.9), torch.optim.AdamW(rest, weight_decay=0.0, fused=True)]
