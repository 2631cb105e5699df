import logging

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from cope_data import CopeError, InputError, build
from cope_train import fit, score, show
from cope_train.engine.muon import Muon
from cope_train.engine.trainer import Trainer
from cope_train.offline import fit as offline
from tests.logs import agent, record, write_log
from tests.train.conftest import SMOLLM2
from tests.train.test_forward import plain_loss


@pytest.fixture
def dataset(dataset_in):
    return dataset_in["turns"]


def test_the_score_is_the_weighted_nll_of_the_rows(dataset, model_folder, caplog):
    caplog.set_level(logging.INFO, "cope")
    model, tokenizer = (auto.from_pretrained(model_folder) for auto in (AutoModelForCausalLM, AutoTokenizer))
    trees, sequences = score(dataset, model_folder), score(dataset, model_folder, per_sample=True)
    assert trees.nll == pytest.approx(3 * plain_loss(model, tokenizer, dataset, "smollm2").item(), rel=1e-5)
    assert sequences.nll == pytest.approx(trees.nll, rel=1e-5)
    assert trees.rows == 12 and trees.tokens < sequences.tokens
    assert f"Scoring {trees.tokens:,} tokens" in caplog.text
    assert (list(trees.kinds), list(trees.ahead)) == (["refund", "text"], [1, 2, 3])
    assert trees.frames()["kinds"]["weighted_nll"].sum() == pytest.approx(trees.nll)
    for parts in (trees.kinds, trees.ahead):
        assert sum(part.weighted_nll for part in parts.values()) == pytest.approx(trees.nll)


def test_a_limit_can_take_the_shortest_episodes(dataset, model_folder):
    assert score(dataset, model_folder, limit=2).rows == 8
    assert list(score(dataset, model_folder, limit=1, shortest=True).kinds) == ["text"]


def test_a_long_history_is_reported_and_skipped_only_on_request(dataset, model_folder, tmp_path, caplog):
    with pytest.raises(InputError, match=r"rows in 2 episodes over --max-tokens of 200.*--skip-long"):
        fit(dataset, model_folder, tmp_path / "out", max_tokens=200)
    assert not list(tmp_path.iterdir())
    skipping = score(dataset, model_folder, max_tokens=200, skip_long=True)
    assert (skipping.rows, skipping.skipped_rows) == (4, 8)
    assert skipping.nll == pytest.approx(score(dataset, model_folder).kinds["text"].weighted_nll, rel=1e-5)
    assert "Skipped 8 rows" in caplog.text


def test_the_models_context_bounds_a_row_too(model_folder, tmp_path):
    built = build(write_log(tmp_path / "log.jsonl", [record("word " * 700)]), tmp_path / "dataset")
    with pytest.raises(InputError, match="over the model's context of 600"):
        score(built.path, model_folder, skip_long=True)


@pytest.mark.parametrize(
    "settings", [{}, {"lora_rank": 4, "gradient_checkpointing": True}], ids=["full", "lora"]
)
def test_fitting_lowers_the_score_of_a_model_that_opens_plainly(
    settings, dataset, quick_model, tmp_path, caplog
):
    caplog.set_level(logging.INFO, "cope")
    fitted = fit(dataset, quick_model, tmp_path, steps=3, lr=0.02, **settings)
    assert f"Training on {sum(step['tokens'] for step in fitted.metrics):,} tokens" in caplog.text
    assert fitted.frames()["loss"]["forecast_nll"][0] == fitted.metrics[0]["forecast_nll"]
    assert score(dataset, tmp_path).nll < 0.99 * score(dataset, quick_model).nll
    before, after = (
        AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (quick_model, tmp_path)
    )
    assert before.keys() == after.keys()
    assert before["model.norm.weight"].equal(after["model.norm.weight"]) == bool(settings)
    assert (tmp_path / "adapter/adapter_config.json").exists() == bool(settings)


def test_the_loss_is_over_the_groups_tried_with_each_coefficient(dataset, tmp_path):
    def first_step(name, **settings):
        return fit(dataset, "tiny", tmp_path / name, steps=1, lr=0.0, **settings).metrics[0]

    forecast, imitation = first_step("f", imitation_coef=0), first_step("i", forecast_coef=0)
    assert forecast["loss"] == pytest.approx(score(dataset, tmp_path / "f").nll / 3, rel=1e-5)
    both = first_step("both", forecast_coef=0.1, imitation_coef=2)
    assert both["loss"] == pytest.approx(0.1 * forecast["loss"] + 2 * imitation["loss"], rel=1e-5)
    in_pieces = first_step("pieces", forecast_coef=0.1, imitation_coef=2, max_tokens=600)
    assert in_pieces["tokens"] > both["tokens"]
    assert in_pieces["grad_norm"] == pytest.approx(both["grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    ("variant", "place", "saved_step"),
    [
        ("tiny", (offline, "_backward"), 3),
        ("full", (Trainer, "step"), 2),
        ("lora", (offline, "_backward"), 3),
    ],
    ids=["tiny", "full, in mid-update", "lora"],
)
def test_an_interrupted_run_ends_as_one_left_alone(
    variant, place, saved_step, dataset, quick_model, tmp_path, monkeypatch
):
    model = "tiny" if variant == "tiny" else quick_model
    settings = {
        "steps": 5,
        "batch_size": 2,
        "save_every": 2,
        "lr": 0.01,
        "lora_rank": 2 if variant == "lora" else None,
    }
    alone = fit(dataset, model, tmp_path / "alone", **settings)

    calls, original = [], getattr(*place)

    def interrupt_the_fourth(*arguments):
        calls.append(arguments)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(*place, interrupt_the_fourth)
    with pytest.raises(KeyboardInterrupt):
        fit(dataset, model, tmp_path / "resumed", **settings)
    resumed = fit(dataset, model, tmp_path / "resumed", **settings)
    assert fit(dataset, model, tmp_path / "resumed", **settings) == resumed
    assert len(calls) == 4 + 5 - saved_step  # and none for the finished run

    assert [step | {"seconds": 0} for step in resumed.metrics] == [
        step | {"seconds": 0} for step in alone.metrics
    ]
    torch.testing.assert_close(
        *(load_file(run.path / "model.safetensors") for run in (alone, resumed)), rtol=0, atol=0
    )
    assert not (resumed.path / "checkpoints").exists()


def test_the_weights_decide_a_conflict_even_one_episode_at_a_time(tmp_path):
    log = write_log(tmp_path / "log.jsonl", [record("left", kind="a"), record("right", kind="b")])
    for heavy, light in ("ab", "ba"):
        folder = build(log, tmp_path / heavy, balance={heavy: 0.95, light: 0.05}, val_fraction=0).path
        fit(folder, "tiny", tmp_path / f"model-{heavy}", steps=24, batch_size=1)
        kinds = score(folder, tmp_path / f"model-{heavy}").kinds
        assert kinds[heavy].nll + 1.5 < kinds[light].nll  # log(0.95 / 0.05) is 2.9


def test_fit_reads_the_exact_weights_however_the_rows_were_resampled(tmp_path):
    records = [record("left", kind="a"), record("right", kind="b"), *[record(success=False, kind="b")] * 2]
    log, losses = write_log(tmp_path / "log.jsonl", records), []
    for resample in (True, False):
        folder = build(log, tmp_path / f"dataset-{resample}", resample=resample, val_fraction=0).path
        losses.append(
            fit(folder, "tiny", tmp_path / f"model-{resample}", imitation_coef=0, lr=0).metrics[0]["loss"]
        )
    kinds = score(folder, tmp_path / "model-False").kinds
    assert (
        losses[0] == losses[1] == pytest.approx((0.5 * kinds["a"].nll + 1.5 * kinds["b"].nll) / 4, rel=1e-5)
    )


def test_a_run_with_other_settings_or_data_is_not_overwritten(dataset_in, tmp_path):
    fit(dataset_in["list"], "tiny", tmp_path, steps=1)
    with pytest.raises(InputError, match="steps was 1, now 2"):
        fit(dataset_in["list"], "tiny", tmp_path, steps=2)
    with pytest.raises(InputError, match="dataset was"):
        fit(dataset_in["turns"], "tiny", tmp_path, steps=1)


def test_a_gradient_that_is_not_finite_stops_the_run(dataset, tmp_path):
    with pytest.raises(CopeError, match="not finite"):
        fit(dataset, "tiny", tmp_path, steps=5, lr=1e17)
    assert not (tmp_path / "model.safetensors").exists()


def test_muon_takes_the_steps_of_torchs_own():
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(24, 8, requires_grad=True) for _ in range(2))
    optimizers = Muon([ours], lr=0.1), torch.optim.Muon([theirs], lr=0.1, weight_decay=0)
    for gradient in torch.randn(3, 24, 8):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # theirs rounds to bfloat16


def test_show_marks_what_carries_loss(model_folder, tmp_path):
    log = write_log(tmp_path / "log.jsonl", [record("look", agent("", ("pay", {"share": 0.3})))])
    folder = build(log, tmp_path / "dataset").path
    call = '<tool_call>{"name": "pay", "arguments": {"share": 0.3}}</tool_call>'
    assert str(show(folder, row=1)).endswith(f"⟦{call}⟧\n\n[user]\nNext?\n\n[assistant]\n⟦<end>⟧\n\n")
    assert str(show(folder, model_folder, row=1)).endswith(
        f"assistant\n⟦{call}<|im_end|>⟧\n<|im_start|>user\nNext?<|im_end|>\n<|im_start|>assistant\n⟦<end><|im_end|>⟧"
    )
    assert "<mark>&lt;end&gt;</mark>" in show(folder, row=1)._repr_html_()
    with pytest.raises(InputError, match="rows are 0 to 1"):
        show(folder, row=2)


@pytest.mark.slow
def test_a_real_model_learns_from_a_real_log(test_data, tmp_path):
    folder = build(test_data / "logs/tau1/gpt-4o_airline.json", tmp_path / "dataset").path
    shortest = {"limit": 2, "shortest": True}
    fit(folder, SMOLLM2, tmp_path / "model", steps=3, **shortest)
    before, after = (
        score(folder, model, split="train", **shortest).nll for model in (SMOLLM2, tmp_path / "model")
    )
    assert after < before
