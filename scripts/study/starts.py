"""The models that the study's arms start from. Each function resumes, and returns its model's folder."""

from pathlib import Path

import cope_data
import cope_envs
import cope_train
from cope_train.online.recipe_files import load_recipe
from cope_train.tiny.warm_start import make_warm_start


def helpdesk(steps: int, folder: Path, layout: str, seed: int) -> Path:
    recipe = load_recipe("helpdesk", {"warm_start.steps": steps, "layout": layout, "seed": seed})
    return make_warm_start(recipe, folder)


def alfworld(folder: Path, layout: str, seed: int) -> Path:
    """A quarter of the recipe's steps, whose model leaves little to learn, and with forecasts."""
    keys = {"warm_start.steps": 600, "warm_start.forecast_coef": 1, "layout": layout, "seed": seed}
    return make_warm_start(load_recipe("alfworld-tiny", keys | {"skip_rejected": True}), folder)


def smollm2(folder: Path, layout: str, seed: int) -> Path:
    """SFT on 96 of the erring expert's successes, so that it writes commands."""
    episodes, dataset = folder / "episodes", folder / "dataset"
    if not dataset.exists():
        cope_envs.collect("helpdesk", "expert:0.3", episodes, tasks=200, seed=seed)
        cope_data.build(episodes, dataset, val_fraction=0)
    model, out = "HuggingFaceTB/SmolLM2-135M-Instruct", folder / "model"
    return cope_train.fit(
        dataset, model, out, steps=24, batch_size=4, lr=2e-4, forecast_coef=0, seed=seed
    ).path
