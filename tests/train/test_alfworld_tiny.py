import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from cope_data import InputError, Store
from cope_train import fit, train
from cope_train.online.recipe_files import load_recipe

SMALL = {"steps": 1, "tasks": 2, "eval.tasks": 2, "warm_start.steps": 2}


@pytest.fixture(scope="module")
def run(test_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alfworld-tiny")
    games = {"data_dir": str(test_data / "alfworld" / "new"), "generate": 24}
    train(
        "alfworld-tiny",
        folder,
        env_settings=games,
        **SMALL,
        **{"eval.env_settings.max_steps": 2, "max_new_tokens": 3},
    )
    return folder


def test_it_learns_from_generated_tasks_and_is_measured_on_official_ones(run):
    for taught in (run / "warm-start" / "episodes", run / "episodes"):
        assert {each.task_id.rpartition("/")[0] for each in Store(taught)} == {"generated/valid_train"}
    assert ["/trial_" in each.task_id for each in Store(run / "evaluations" / "step-1")] == [True, True]
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.num_hidden_layers == 3


def test_it_trains_on_rejected_actions_too(run):
    rejected = [turn for each in Store(run / "episodes") for turn in each.turns if not turn.valid]
    assert any(map(load_recipe("alfworld-tiny", {}).admits, rejected))


def test_a_name_is_one_token_and_no_text_is_lost(run):
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.tokenize("go to countertop 1") == ["go to", " countertop 1"]
    assert len(tokenizer.encode("Nothing happens.")) == 1
    for text in ("go to cabinet 987", "Ünseen  wörds, a 茶 1\n"):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_unknown_preset_is_refused(tmp_path):
    with pytest.raises(InputError, match="helpdesk, alfworld"):
        fit(tmp_path, "tiny", tmp_path / "out", tiny_preset="large")
