"""A model's forward in two halves: its decoder over a whole tree, then its head over some nodes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from cope_train.tree import attention
from cope_train.tree.prefix_tree import Tree


def decode(model: PreTrainedModel, tree: Tree, *, with_flex: bool = False, **options: Any) -> ModelOutput:
    """The output of the decoder, which must have our attention. Other keywords go to it."""
    with attention.over(tree, with_flex=with_flex):
        return decode_packed(model, tree.tokens, tree.depth, **options)


def decode_packed(model: PreTrainedModel, tokens: Tensor, positions: Tensor, **options: Any) -> ModelOutput:
    """Of tokens in one row, where our attention says which see which."""
    decoder = model.get_decoder()
    if "logits_to_keep" in inspect.signature(decoder.forward).parameters:
        # Given a count rather than a list, Gemma 4's decoder would slice the masks.
        options["logits_to_keep"] = torch.arange(len(tokens), device=tokens.device)
    return decoder(
        input_ids=tokens[None],
        position_ids=positions[None],
        # Without a mask, transformers would search the positions for packed sequences.
        attention_mask=torch.ones_like(tokens[None]),
        use_cache=False,
        **options,
    )


def head_logits(model: PreTrainedModel, output_class: type[ModelOutput], states: Tensor) -> Tensor:
    """From `[nodes, hidden size]` to `[nodes, vocabulary]`.

    Families scale or cap logits in their `forward`, around the head. So that very `forward` is run, with a
    decoder that only hands back these states.
    """
    output = output_class(last_hidden_state=states[None])
    with replacing_forward(model.get_decoder(), lambda *args, **kwargs: output):
        logits: Tensor = model(input_ids=states.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits
    return logits.squeeze(0)


@contextmanager
def replacing_forward(module: torch.nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    hooked = vars(module).get("forward")  # accelerate sets one
    module.forward = forward
    try:
        yield
    finally:
        del module.forward
        if hooked:
            module.forward = hooked
