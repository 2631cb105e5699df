"""Whether a model can take a prefix tree. It is decided once, and the same way in every precision."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from cope_data._util.progress import log
from cope_train.tree import attention, last_layer
from cope_train.tree.decoder import decode, head_logits
from cope_train.tree.prefix_tree import Branch, Span, Tree

_TOLERANCE = 1e-4  # a share of the logits' spread
_HALF = (torch.bfloat16, torch.float16)

_decided: WeakKeyDictionary[PreTrainedModel, bool] = WeakKeyDictionary()
_narrowing: WeakSet[PreTrainedModel] = WeakSet()


def takes_tree(model: PreTrainedModel) -> bool:
    """If so, the model now has our attention. If not, it is unchanged, and the first call logs why."""
    if model not in _decided:
        obstacle = _known_obstacle(model) or _trial_obstacle(model, narrowed=False)
        if not obstacle and not _trial_obstacle(model, narrowed=True):
            _narrowing.add(model)
        _decided[model] = obstacle is None
        if obstacle:
            log.warning(
                f"This model cannot take a prefix tree ({obstacle}), so each row gets a pass of its own, "
                "and the hf sampler keeps no cache between turns."
            )
    # Its owner may have given it another attention since.
    if not _decided[model] or attention.own_implementation(model.get_decoder()) not in attention.REPLACEABLE:
        return False
    attention.install(model.get_decoder())
    return True


def narrows(model: PreTrainedModel) -> bool:
    """Whether `takes_tree` found that its last layer can be run for some nodes alone."""
    return model in _narrowing


def copy_decision(original: PreTrainedModel, copy: PreTrainedModel) -> None:
    if original in _decided:
        _decided[copy] = _decided[original]
    if narrows(original):
        _narrowing.add(copy)


def _known_obstacle(model: PreTrainedModel) -> str | None:
    """What the config tells. Some of it would only show in a longer sequence than the trial's."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if getattr(config, "attn_temperature_tuning", False):
        return "it scales attention by a token's place in the input"
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # or one for each layer type
    if any(each.get("rope_type") in ("dynamic", "longrope") for each in ropes):
        return "its position encoding depends on the longest sequence"
    if not model.is_backend_compatible() or not isinstance(model.get_decoder(), PreTrainedModel):
        return "its attention cannot be replaced"
    if (own := attention.own_implementation(model.get_decoder())) not in attention.REPLACEABLE:
        return f"it was loaded with {own}, not sdpa"
    return None


def _trial_obstacle(model: PreTrainedModel, narrowed: bool) -> str | None:
    try:
        with torch.no_grad(), _evaluating(model), _in_float32(model.device):
            # Even float32's rounding can send a token to another expert, but hardly in two trials.
            agrees = any(_trial_error(model, first, narrowed) <= _TOLERANCE for first in (5, 9))
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        return f"a trial tree raised {type(error).__name__}"
    return None if agrees else "a trial tree gave other numbers than its sequences"


def _trial_error(model: PreTrainedModel, first_token: int, narrowed: bool) -> float:
    """How far a tree of two branches is from the model's own logits, with its last layer narrowed or not."""
    stem, branch = 3, 7
    tokens = (first_token + torch.arange(stem + 2 * branch)) % model.config.get_text_config().vocab_size
    rows = sorted(tokens[:stem].tolist() + part.tolist() for part in tokens[stem:].split(branch))
    tree = Tree.of([Branch([row], [Span(1, len(row), 1.0)]) for row in rows], model.device)
    inputs = torch.tensor(rows, device=model.device)[:, :-1]
    own = model(input_ids=inputs, use_cache=False).logits.flatten(0, 1)
    attention.install(model.get_decoder())
    try:
        nodes, places = tree.terms.node.sort()  # the stem's are there twice
        with last_layer.only_for(model, nodes) if narrowed else nullcontext():
            output = decode(model, tree)
        states = output.last_hidden_state[0, places.argsort() if narrowed else tree.terms.node]
        ours = head_logits(model, type(output), states)
    finally:
        attention.uninstall(model.get_decoder())
    usable = own > torch.finfo(torch.float16).min  # some families rule tokens out
    return float((ours - own)[usable].square().mean().sqrt() / own[usable].std())


@contextmanager
def _evaluating(model: PreTrainedModel) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def _in_float32(device: torch.device) -> Iterator[None]:
    """In bfloat16 a deep model's rounding is as large as a real fault: no tolerance tells them apart."""
    matmul = torch.backends.cuda.matmul
    precision, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with _Widened(device):
            yield
    finally:
        matmul.fp32_precision = precision


class _Widened(TorchFunctionMode):
    """Casts each operation's inputs as it runs, so the model is neither changed nor held twice."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func.__name__ in ("__get__", "__set__"):  # an attribute, such as a weight's shape or dtype
            found = func(*args)
            return _widen(found) if isinstance(found, torch.dtype) else found
        # For each operation, since accelerate turns autocast on inside a model's forward.
        with torch.autocast(self._device.type, enabled=False):
            return func(*map(_widen, args), **{name: _widen(each) for name, each in (kwargs or {}).items()})


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _HALF:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
