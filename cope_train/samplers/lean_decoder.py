"""The layers of Llama, Qwen2 and Qwen3 in as few operations as they need, for sampling.

A pass over a few tokens is nearly all Python. transformers' own forward has twice the operations, and a
module call around each. Any other family goes through that forward.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, silu
from transformers import LlamaForCausalLM, PreTrainedModel, Qwen2ForCausalLM, Qwen3ForCausalLM

from cope_train.samplers.row_attention import Packed
from cope_train.tree.blocks import Softmax

_Function = Callable[[Tensor], Tensor]


class _Layer:
    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self.softmax = Softmax(attention.scaling)
        self.attention_norm = _norm(layer.input_layernorm)
        self.query, self.key, self.value, self.output = map(
            _linear, (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
        )
        self.query_norm = getattr(attention, "q_norm", lambda heads: heads)
        self.key_norm = getattr(attention, "k_norm", lambda heads: heads)
        self.mlp_norm = _norm(layer.post_attention_layernorm)
        self.gate, self.up, self.down = map(_linear, (mlp.gate_proj, mlp.up_proj, mlp.down_proj))


class LeanDecoder:
    def __init__(self, model: PreTrainedModel) -> None:
        decoder = model.model
        self._embed, self._rotary = decoder.embed_tokens, decoder.rotary_emb
        self._norm, self._head = _norm(decoder.norm), _linear(model.lm_head)
        self._layers = list(map(_Layer, decoder.layers))
        self._head_size = decoder.layers[0].self_attn.head_dim
        self._rotations = cache(self._make_rotations)

    @staticmethod
    def suits(model: PreTrainedModel) -> bool:
        return (
            type(model) in (LlamaForCausalLM, Qwen2ForCausalLM, Qwen3ForCausalLM)
            and model.config.hidden_act == "silu"
            and "sliding_attention" not in (getattr(model.config, "layer_types", None) or ())
            and model.model.rotary_emb.rope_type not in ("dynamic", "longrope")
            and not any(map(_is_altered, (*model.model.layers.modules(), model.model.norm, model.lm_head)))
        )

    def __call__(self, packed: Packed) -> Tensor:
        """The logits that follow each row."""
        states, size, attend = self._embed(packed.tokens), self._head_size, packed.attention()
        table = self._rotations(max(packed.lengths).bit_length(), states.dtype, states.device)
        (cos, sin), shape = table.index_select(1, packed.positions), (len(states), -1, size)

        def rotated(heads: Tensor, norm: _Function) -> Tensor:
            """In the dtype that it came in. Under autocast the norm's weights and the table are float32."""
            normed = norm(heads.view(shape))
            return torch.addcmul(normed * cos, normed.roll(size // 2, -1), sin).to(heads.dtype)

        for layer in self._layers:
            normed = layer.attention_norm(states)
            keys = packed.store(rotated(layer.key(normed), layer.key_norm))
            values = packed.store(layer.value(normed).view(shape))
            if layer is self._layers[-1] and shape[0] > len(packed.places):
                # Nothing reads the other tokens' states.
                packed, last = packed.last_tokens()
                states, normed, cos, sin = (each.index_select(0, last) for each in (states, normed, cos, sin))
                attend, shape = packed.attention(), (len(last), -1, size)
            query = rotated(layer.query(normed), layer.query_norm)
            states = states + layer.output(attend(query, keys, values, layer.softmax).flatten(1))
            normed = layer.mlp_norm(states)
            states = states + layer.down(silu(layer.gate(normed)) * layer.up(normed))
        return self._head(self._norm(states))

    def _make_rotations(self, bits: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """`[2, positions, 1, head size]`: the cosines, and the sines with the sign of their half."""
        positions = torch.arange(1 << bits, device=device)
        with torch.autocast(device.type, enabled=False):
            table = torch.cat(self._rotary(positions.to(dtype), positions[None]))[:, :, None]
        table[1, :, :, : self._head_size // 2] *= -1
        return table


def _is_altered(module: nn.Module) -> bool:
    """As by a user's hook, by accelerate for several devices, or by TRL for a head in float32."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _linear(module: nn.Module) -> _Function:
    """One with an adapter, or a quantized one, is called as it is."""
    return partial(linear, weight=module.weight, bias=module.bias) if type(module) is nn.Linear else module


def _norm(module: Any) -> _Function:
    if not type(module).__name__.endswith("RMSNorm"):  # it has an adapter
        return cast(_Function, module)
    weight = module.weight
    return partial(rms_norm, normalized_shape=weight.shape, weight=weight, eps=module.variance_epsilon)
