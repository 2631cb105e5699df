"""Which of the split's tasks a recipe may train on, given its task lists, and the data behind them."""

from collections.abc import Collection
from contextlib import closing

from cope_data._util.errors import InputError, first_few
from cope_envs.base import TextEnv
from cope_envs.evaluation.task_lists import choose_tasks, listed_tasks
from cope_envs.specs import EnvSpec, text_env
from cope_train.online.recipe import Recipe


def training_task_list(recipe: Recipe) -> list[str] | None:
    """The ids, or None for all of the split. No task of the held-out list is among them."""
    held_out_list = recipe.eval.task_list if _splits_meet(recipe) else None
    if held_out_list is None:
        return None if recipe.task_list is None else _ids(recipe.training_env, recipe.task_list)
    ids, held_out = _ids(recipe.training_env, recipe.task_list), set(_ids(recipe.held_out_env, held_out_list))
    if recipe.task_list is not None and (both := [each for each in ids if each in held_out]):
        raise InputError(
            f"{recipe.task_list} and {held_out_list} both name {first_few(map(repr, both))}. "
            "A task that is trained on is not held out."
        )
    if held_out.issuperset(ids):
        raise InputError(f"{held_out_list} holds out every task, which leaves none to train on.")
    return [each for each in ids if each not in held_out]


def also_trained_on(recipe: Recipe, held_out: TextEnv, ids: Collection[str]) -> int:
    """How many of these held-out tasks are in the training pool, as when both are of one split."""
    if recipe.training_env.split is None or not _splits_meet(recipe):
        return 0
    with closing(recipe.training_env.make()) as made:
        env = text_env(made)
        if env.describe_edition() != held_out.describe_edition():  # two domains may use one id
            return 0
        return sum(
            task.id in ids for task in choose_tasks(env, training_task_list(recipe), recipe.task_pool, 0)
        )


def data_versions(recipe: Recipe) -> dict[str, str]:
    """The `data_version` of each env that is played and has one, by a name for messages."""
    versions = {}
    for label, part in recipe.by_env.items():
        held_out = {f"{label}'s held-out tasks": part.held_out_env} if recipe.eval.every else {}
        for name, spec in ({label: part.training_env} | held_out).items():
            if spec.env_class.data_version is not TextEnv.data_version:  # making an env can be slow
                with closing(spec.make()) as made:
                    versions[name] = str(text_env(made).data_version())
    return versions


def _splits_meet(recipe: Recipe) -> bool:
    """Otherwise the two may use one id for different tasks."""
    splits = {recipe.training_env.split, recipe.held_out_env.split}
    return len(splits) == 1 or "all" in splits


def _ids(spec: EnvSpec, task_list: str | None) -> list[str]:
    with closing(spec.make()) as made:
        env = text_env(made)
        return [task.id for task in (env.tasks if task_list is None else listed_tasks(env, task_list))]
