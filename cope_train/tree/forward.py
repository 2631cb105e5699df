"""From branches to log-probabilities: through prefix trees where the model allows, or else per sample."""

import inspect
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from cope_train.tree import last_layer
from cope_train.tree.decoder import decode, head_logits
from cope_train.tree.prefix_tree import Branch, MicroBatch, Tree, pack, pack_per_sample
from cope_train.tree.router import RouterLoss
from cope_train.tree.support import copy_decision, narrows, takes_tree

_LOGITS_A_CHUNK = 1 << 25
_LARGEST_WITHOUT_FLEX = 512  # it compiles other kernels for very short inputs


class Scores(NamedTuple):
    """What a pass gives for each of a tree's terms. All are `[terms]`."""

    logprobs: Tensor
    entropy: Tensor
    """Zero unless it was asked for."""
    router_loss: Tensor
    """To add to each term's loss, under its own weight. Zero for a dense model, and without gradients."""


class Forward(torch.nn.Module):
    """Runs one model. It may switch the model's attention to ours, which serves ordinary calls as before.

    It is a module so that FSDP can wrap the whole of a pass.
    """

    def __init__(self, model: PreTrainedModel, *, per_sample: bool = False, flex: bool = False) -> None:
        """`flex` asks for FlexAttention whenever a tree is on a GPU."""
        super().__init__()
        self.model = model
        self.per_sample = per_sample or not takes_tree(model)
        self.narrows = not self.per_sample and narrows(model)
        """Whether the last layer may be run only for the nodes that carry loss."""
        self._flex, self._router_loss = flex, RouterLoss.of(model)

    def for_copy(self, model: PreTrainedModel) -> "Forward":
        """The same kind of pass for another copy of the model, such as the reference model."""
        copy_decision(self.model, model)
        return Forward(model, per_sample=self.per_sample, flex=self._flex)

    def pack(self, branches: Iterable[Branch], max_tokens: int) -> list[MicroBatch]:
        return pack_per_sample(branches) if self.per_sample else pack(branches, max_tokens)

    def run(self, batch: MicroBatch) -> tuple[Tree, Tensor]:
        """The tree of a micro-batch from `pack`, and the log-probability of each of its terms."""
        tree = Tree.of(batch.branches, self.model.device)
        return tree, self(tree).logprobs

    def forward(self, tree: Tree, temperature: float = 1.0, entropy: bool = False) -> Scores:
        """Sampled terms are scored at the temperature."""
        # A row of logits for each node with a loss, or two where it is needed at both temperatures.
        tempered = tree.terms.sampled & (temperature != 1)
        keys, rows = (2 * tree.terms.node + tempered).unique(return_inverse=True)
        temperatures = None if temperature == 1 else torch.where(keys % 2 == 1, temperature, 1.0)
        router_loss = self._router_loss if torch.is_grad_enabled() else None
        options = {"output_router_logits": True} if router_loss else {}
        if self.per_sample:
            output, logits = self._run_sequence(tree, keys // 2, options)
            scores = _pick(logits, temperatures, rows, tree.terms.target, entropy)
        else:
            output, states = self._states(tree, keys // 2, options)
            scores = self._through_head(type(output), states, temperatures, rows, tree.terms.target, entropy)
        logprobs, entropies = scores[:, 0].clone(), scores[:, 1].clone()  # FSDP warns of views
        if router_loss and output.router_logits:
            return Scores(logprobs, entropies, router_loss(tree, output.router_logits))
        return Scores(logprobs, entropies, torch.zeros_like(logprobs))

    def _run_sequence(
        self, sequence: Tree, nodes: Tensor, options: dict[str, bool]
    ) -> tuple[ModelOutput, Tensor]:
        """The output and the nodes' logits, by the model's own forward alone, so any model will do."""
        inputs = {"input_ids": sequence.tokens[None], "use_cache": False, **options}
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            output = self.model(**inputs, logits_to_keep=nodes)
            return output, output.logits[0]
        output = self.model(**inputs)
        return output, output.logits[0, nodes]

    def _states(self, tree: Tree, nodes: Tensor, options: dict[str, bool]) -> tuple[ModelOutput, Tensor]:
        """The decoder's output, and its states at the nodes."""
        # A router's loss counts every token of the last layer too.
        may_narrow = self.narrows and not options and not self._takes_flex(tree)
        if may_narrow and last_layer.should_narrow(self.model, tree, nodes):
            with last_layer.only_for(self.model, nodes):
                output = self._decode(tree, options)
            return output, output.last_hidden_state[0]
        output = self._decode(tree, options)
        return output, output.last_hidden_state[0, nodes]

    def _decode(self, tree: Tree, options: dict[str, bool]) -> ModelOutput:
        return decode(self.model, tree, with_flex=self._takes_flex(tree), **options)

    def _takes_flex(self, tree: Tree) -> bool:
        """FlexAttention has no dropout, and no kernel for heads of under 16 numbers."""
        if not (self._flex and tree.tokens.is_cuda and len(tree) > _LARGEST_WITHOUT_FLEX):
            return False
        config = self.model.config.get_text_config()
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        drops = any(getattr(config, name, 0) for name in ("attention_dropout", "attn_pdrop"))
        return bool(head_size >= 16) and not (drops and self.model.training)

    def _through_head(
        self,
        output_class: type[ModelOutput],
        states: Tensor,
        temperatures: Tensor | None,
        rows: Tensor,
        targets: Tensor,
        entropy: bool,
    ) -> Tensor:
        """Where there are several chunks of logits, they are recomputed rather than kept."""
        size = max(1, logits_in_a_chunk(states.is_cuda) // self.model.config.get_text_config().vocab_size)

        def chunk(states: Tensor, start: int, terms: Tensor | slice) -> Tensor:
            own = None if temperatures is None else temperatures[start : start + size]
            logits = head_logits(self.model, output_class, states)
            return _pick(logits, own, rows[terms] - start, targets[terms], entropy)

        if len(states) <= size:
            return chunk(states, 0, slice(None))
        scores: Tensor = states.new_empty(len(rows), 2, dtype=torch.float32)
        for number, part in enumerate(states.split(size)):
            terms = rows // size == number
            scores[terms] = checkpoint(chunk, part, number * size, terms, use_reentrant=False)
        return scores


def logits_in_a_chunk(on_gpu: bool) -> int:
    """Each chunk makes a whole gradient for the head, so a GPU is given larger ones."""
    return _LOGITS_A_CHUNK * (4 if on_gpu else 1)


def _pick(
    logits: Tensor, temperatures: Tensor | None, rows: Tensor, targets: Tensor, entropy: bool
) -> Tensor:
    """From `[rows, vocabulary]` to `[terms, 2]`."""
    logits = logits.float() if temperatures is None else logits.float() / temperatures[:, None]
    logprobs = logits.log_softmax(dim=-1)
    picked = logprobs[rows, targets]
    spread = -(logprobs.exp() * logprobs).sum(dim=-1)[rows] if entropy else torch.zeros_like(picked)
    return torch.stack([picked, spread], dim=1)
