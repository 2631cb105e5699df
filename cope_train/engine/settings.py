"""The settings that `score`, `fit` and `train` share. Reading them needs no torch."""

from dataclasses import dataclass

from cope_data._util.arguments import Settings
from cope_data._util.errors import InputError, require_at_least


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    """How sequences go through a model."""

    seed: int = 0
    """Decides every random choice, such as the order of the data and any new weights."""
    max_tokens: int = 8192
    """The most tokens in one pass, which bounds memory. No row is cut: only `train` runs a longer one."""
    per_sample: bool = False
    """Give each sequence a pass of its own rather than a prefix tree: the same result, more slowly."""
    bfloat16: bool | None = None
    """Compute in bfloat16. Trained weights stay in float32. By default, on a GPU that has it."""
    flex_attention: bool = True
    """Use FlexAttention on a GPU. Without it, trees go through blocks of ordinary attention, as on a CPU."""
    check_memory: bool = True
    """Estimate the run's memory before loading the model, and refuse a run that cannot fit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, seed=self.seed)
        require_at_least(1, max_tokens=self.max_tokens)


@dataclass(frozen=True, kw_only=True)
class TrainerSettings(ComputeSettings):
    """How a model's weights are updated."""

    weight_decay: float = 0.01
    """AdamW's weight decay. Training the tiny model from scratch uses none."""
    max_grad_norm: float = 1.0
    """Clip the gradient to this norm. `fit` scales it by each batch's relative weight."""
    lora_rank: int | None = None
    """Train LoRA adapters of this rank rather than all weights."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, weight_decay=self.weight_decay)
        require_at_least(1, lora_rank=self.lora_rank)
        if not self.max_grad_norm > 0:
            raise InputError(f"--max-grad-norm must be above 0, got {self.max_grad_norm}.")
