"""The recipes for one card: a step with full passes, in their models' shapes, against its estimate."""

from functools import partial
from typing import TYPE_CHECKING

import torch

from cope_train.engine.footprint import MemoryPlan, ModelSize, estimate, total
from cope_train.engine.models import best_device, use_bfloat16
from cope_train.losses import weighted_nll
from scripts.bench_update.measuring import make_model, measured
from scripts.bench_update.workloads import HOUSEHOLD
from scripts.gpu_checks.checks import COPE, Check, Finding

if TYPE_CHECKING:
    from cope_train.online.recipe import Recipe

_RECIPES = {"alfworld-80gb": ("qwen-7b", 80), "alfworld-24gb": ("qwen-1.5b", 24)}


def checks() -> list[Check]:
    return [Check(f"memory: `{name}`", partial(fits, name), (*COPE, "peft")) for name in _RECIPES]


def fits(name: str) -> Finding:
    from cope_train.online.recipe_files import load_recipe

    (shape, card), recipe = _RECIPES[name], load_recipe(name, {})
    if not torch.cuda.is_available():
        shape, recipe = "small", load_recipe(name, {"max_tokens": 400, "max_episode_tokens": 600})
    elif torch.cuda.mem_get_info()[1] < 0.95 * card * 1e9:  # some report a little less
        return Finding(f"needs a card of {card} GB", "not run")
    least, expected, found = update_memory(shape, recipe)
    return Finding.of(
        f"an update takes {found:.1f} GB, and the estimate is {expected:.1f}", least < found < 0.85 * card
    )


def update_memory(shape: str, recipe: "Recipe") -> tuple[float, float, float]:
    """In GB: the least and the peak that are estimated, and the peak that is measured."""
    from cope_train.engine.ranks import Ranks
    from cope_train.engine.trainer import Trainer

    bfloat16 = use_bfloat16(best_device())
    model = make_model(shape, None, torch.bfloat16 if bfloat16 and recipe.lora_rank else torch.float32)
    plan = MemoryPlan(
        max_tokens=recipe.max_tokens,
        bfloat16=bfloat16,
        gpu=torch.cuda.is_available(),
        lora_rank=recipe.lora_rank,
        gradient_checkpointing=recipe.gradient_checkpointing,
    )
    least, peak = estimate(ModelSize.of(model), plan)
    trainer = Trainer(model.train(), recipe, Ranks())
    # Two passes, each one episode that all but fills it, so that the second runs beside the gradients.
    steps = (recipe.max_tokens - HOUSEHOLD.prompt) // (HOUSEHOLD.turn + HOUSEHOLD.observation) + 1
    group = HOUSEHOLD._replace(episodes=2, steps=steps).group(model.config.vocab_size)
    with measured() as figures:
        for episode in group:
            batches = trainer.forward.pack(episode.turns, 1 << 20)
            for tree, scores in trainer.passes(batches, entropy=True):
                trainer.backward(weighted_nll(scores.logprobs, tree.terms, 1) + scores.entropy.sum())
        trainer.step(recipe.lr, recipe.max_grad_norm)
    return total(least) / 1e9, total(peak) / 1e9, figures["gb"]
