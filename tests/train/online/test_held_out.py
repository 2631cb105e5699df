"""Held-out tasks are the benchmark's own, and a run says so when they are not held out."""

import pytest

import cope_data
import cope_envs
from cope_train.online.recipe_files import load_recipe
from cope_train.online.rollouts import HeldOut


@pytest.fixture
def alfworld(env_settings):
    return {"data_dir": str(env_settings("alfworld")["data_dir"]), "split": "valid_train", "generate": 30}


@pytest.mark.parametrize("recipe", ["alfworld", "alfworld-tiny", "alfworld-windowed"])
def test_generated_tasks_are_for_training_alone(recipe, alfworld, caplog):
    keys = {f"env_settings.{key}": value for key, value in alfworld.items()}
    plans = HeldOut(load_recipe(recipe, keys)).plans
    assert plans and not any(plan.task.startswith("generated/") for plan in plans)
    assert "held-out" not in caplog.text
    HeldOut(load_recipe(recipe, keys | {"eval.env_settings.generate": 5}))
    assert "held-out tasks: These tasks are generated" in caplog.text


def test_an_audit_and_a_card_say_that_tasks_are_generated(alfworld, tmp_path):
    store = cope_envs.collect("alfworld", "expert", tmp_path / "store", tasks=6, env_settings=alfworld).store
    assert any("tasks are generated" in warning for warning in cope_data.audit(store).warnings)
    card = cope_data.build(store, tmp_path / "dataset", val_fraction=0).path / "README.md"
    assert "tasks are generated" in card.read_text()


def test_held_out_tasks_that_are_trained_on_are_counted(caplog):
    HeldOut(load_recipe("helpdesk", {"eval.tasks": 20}))
    assert not caplog.text
    HeldOut(load_recipe("helpdesk", {"eval.tasks": 20, "env_settings.split": "test"}))
    assert "20 of the 20 held-out tasks of helpdesk are also trained on" in caplog.text
