"""Running a decoder's last layer only for the nodes that carry loss.

Of any other node, nothing reads that layer's output: only its key and value are needed. So the layer is
started on all nodes, stopped where it would attend, and then run on those with loss, which attend to the
keys of all. The model's own code does both, and `support` tries whether that gives its own numbers.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from cope_train.tree.blocks import Mask, Softmax
from cope_train.tree.decoder import replacing_forward
from cope_train.tree.prefix_tree import Tree

_LARGEST_SHARE = 0.75  # of the nodes: beyond it, starting the layer twice costs about what is saved


def should_narrow(model: PreTrainedModel, tree: Tree, nodes: Tensor) -> bool:
    """Not under gradient checkpointing, which would run the layer again after `only_for` has ended."""
    layer = _last_layer(model)
    is_checkpointed = layer.training and layer.gradient_checkpointing
    return 0 < len(nodes) <= _LARGEST_SHARE * len(tree) and not is_checkpointed


def only_for(model: PreTrainedModel, nodes: Tensor) -> AbstractContextManager[None]:
    """Inside, the decoder gives the states of these nodes alone. They are in order, and may repeat."""
    layer = _last_layer(model)
    usual = layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        [mask] = (each for each in (*args, *kwargs.values()) if isinstance(each, Mask))
        narrowed = _Narrowed(mask.tree, mask.window, nodes)

        def for_all(value: Any) -> Any:
            return narrowed if value is mask else value

        def for_nodes(value: Any) -> Any:
            if type(value) is tuple:  # such as the rotary embeddings
                return tuple(map(for_nodes, value))
            has_each_node = isinstance(value, Tensor) and value.shape[:2] == (1, len(mask.tree))
            return value.index_select(1, nodes) if has_each_node else for_all(value)

        def run(change: Callable[[Any], Any]) -> Any:
            return usual(*map(change, args), **{name: change(value) for name, value in kwargs.items()})

        with suppress(_HasKeysError):
            run(for_all)
        return run(for_nodes)

    return replacing_forward(layer, forward)


class _HasKeysError(Exception):
    """Stops the layer's first run."""


class _Narrowed(Mask):
    """Its first call gives it the keys and values, and its second the queries."""

    _of_all: tuple[Tensor, Tensor] | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        if self._of_all is None:
            self._of_all = key, value
            raise _HasKeysError
        return super().attend(query, *self._of_all, softmax)


def _last_layer(model: PreTrainedModel) -> GradientCheckpointingLayer:
    lists = model.get_decoder().children()
    return [
        layer for each in lists for layer in each.children() if isinstance(layer, GradientCheckpointingLayer)
    ][-1]
