"""Our envs and losses in TRL's real trainers."""

import logging
from contextlib import closing
from itertools import pairwise
from statistics import fmean

import datasets
import numpy as np
import peft
import pytest
import torch
import trl
from torch.nn.functional import cross_entropy
from transformers import TrainerCallback

from cope_data import CopeError, InputError
from cope_envs import evaluate
from cope_train.engine.models import load_model, load_tokenizer
from cope_train.integrations.trl import EnvRollouts, ForecastGRPOTrainer, ForecastSettings, WeightedSFTTrainer
from cope_train.integrations.trl.appending import after_reply, check_template
from cope_train.online.objective import samples
from cope_train.online.recipe_files import load_recipe
from cope_train.tiny.warm_start import make_warm_start
from cope_train.tokenize.adapting import calling
from cope_train.tokenize.encoder import Encoder
from scripts import bench_step
from tests.train.gradients import assert_same, flat, our_forecast_gradient
from tests.train.processes import on_two_ranks
from tests.train.toy import ENV

pytestmark = pytest.mark.filterwarnings("ignore:.pin_memory", "ignore:You are using 'rollout_func'")

QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
ONE_STEP = QUIET | {"max_steps": 1, "max_grad_norm": 0}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


class Gradients(TrainerCallback, list):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.append(flat(weight.grad for weight in model.parameters() if weight.requires_grad))


def without_dropout(folder):
    model = load_model(folder)
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0
    return model


def grpo(folder, out, rollouts=None, trainer=trl.GRPOTrainer, keywords=None, **config):
    """Trains, and returns the trainer, the episodes, and each step's gradient."""
    rollouts, episodes, gradients = rollouts or EnvRollouts(ENV), [], Gradients()

    def noted(episode, **_):
        episodes.extend(episode)
        return [None] * len(episode)

    sizes = {"num_generations": 3, "per_device_train_batch_size": 12, "max_completion_length": 4}
    made = trainer(
        without_dropout(folder),
        reward_funcs=[rollouts.success, noted],
        args=trl.GRPOConfig(str(out), **ONE_STEP | sizes | config),
        train_dataset=rollouts.dataset(),
        eval_dataset=rollouts.dataset("test"),
        processing_class=load_tokenizer(folder),
        rollout_func=rollouts,
        callbacks=[gradients],
        **keywords or {},
    )
    with closing(rollouts):
        made.train()
    return made, episodes, gradients


def test_trl_gets_the_very_tokens_sampled_with_loss_on_them_alone(toy_model, tmp_path):
    rollouts = EnvRollouts(ENV, env_settings={"breaks": 0.2})
    trainer, _, _ = grpo(toy_model, tmp_path, rollouts, temperature=0.7)
    with closing(rollouts):
        played = rollouts(list(rollouts.dataset()["prompt"]) * 2, trainer)
    model, encoder = trainer.model.eval(), Encoder(trainer.processing_class)
    assert {each.status for each in played["episode"]} == {"finished", "truncated", "error"}
    respelled, mark = 0, encoder.template.call_end
    for prompt, completion, logprobs, mask, episode in zip(*played.values(), strict=True):
        turns, tokens, mask = samples(episode), torch.tensor(prompt + completion), torch.tensor(mask).bool()
        assert torch.tensor(completion)[mask].tolist() == [
            token for turn in turns for token in turn.token_ids
        ]
        scores = (model(tokens[None]).logits[0, len(prompt) - 1 : -1] / 0.7).log_softmax(1)
        own = scores[range(len(completion)), completion]
        assert torch.allclose(own[mask], torch.tensor(logprobs)[mask], atol=1e-4)
        for earlier, later in pairwise(episode.turns):
            read = len(earlier.sample.prompt_ids) + len(earlier.sample.token_ids)
            rendered = encoder.template.render(episode.context(later), (), to_reply=True)
            answer = mark + mark.join(rendered.split(mark)[-2:])
            assert encoder.decode(later.sample.prompt_ids[read - 1 :]).endswith(answer)
            assert mark + mark not in encoder.decode(later.sample.prompt_ids)
            respelled += encoder.encode(rendered) != list(later.sample.prompt_ids)
    assert respelled


def test_it_evaluates_on_held_out_tasks_and_trains_an_adapter_in_bfloat16(toy_model, tmp_path):
    keywords = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
    config = {"max_steps": 2, "eval_strategy": "steps", "per_device_eval_batch_size": 12, "bf16": True}
    trainer, episodes, gradients = grpo(toy_model, tmp_path, None, ForecastGRPOTrainer, keywords, **config)
    assert [int(each.task_id) >= 12 for each in episodes] == ([False] * 12 + [True] * 12) * 2
    first, held_out = trainer.state.log_history[:2]
    assert first["reward"] == pytest.approx(fmean(each.success for each in episodes[:12]))
    assert first["forecast_loss"] > 0 and "eval_success/hard" in held_out and gradients[1].any()


def forecast_gradient(folder, out, reduction, config):
    """What the subclass adds to `GRPOTrainer`'s gradient, and the episodes, which are the same for both."""
    _, plain_episodes, [plain] = grpo(folder, out, **config)
    keywords = {"forecast_coef": 0.5, "forecast": ForecastSettings(reduction=reduction)}
    _, episodes, [both] = grpo(folder, out, None, ForecastGRPOTrainer, keywords, **config)
    assert episodes == plain_episodes and plain.any()
    return (both - plain) / 0.5, episodes


@pytest.mark.parametrize(("reduction", "accumulation"), [("paper", 1), ("paper", 4), ("tokens", 3)])
def test_the_subclass_adds_our_forecast_gradient(reduction, accumulation, toy_model, tmp_path):
    config = {"per_device_train_batch_size": 12 // accumulation, "gradient_accumulation_steps": accumulation}
    added, episodes = forecast_gradient(toy_model, tmp_path, reduction, config)
    assert_same(added, our_forecast_gradient(episodes, toy_model, reduction=reduction))


def test_a_generation_batch_over_two_optimizer_steps_gives_our_gradient_as_their_mean(toy_model, tmp_path):
    config = {"per_device_train_batch_size": 6, "steps_per_generation": 2, "max_steps": 2, "learning_rate": 0}
    _, episodes, plain = grpo(toy_model, tmp_path, **config)
    _, _, both = grpo(toy_model, tmp_path, None, ForecastGRPOTrainer, {"forecast_coef": 1}, **config)
    assert_same(np.subtract(both, plain).mean(axis=0), our_forecast_gradient(episodes, toy_model))


def test_on_two_ranks_that_split_a_group_it_is_the_same(toy_model, tmp_path):
    config = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_generations": 4}
    ranks = on_two_ranks(forecast_gradient, toy_model, tmp_path, "paper", config)
    ours = our_forecast_gradient(ranks[0][1] + ranks[1][1], toy_model)
    assert ranks[0][1][-1].group_id == ranks[1][1][0].group_id
    for added, _ in ranks:
        assert_same(added, ours)


def test_what_cannot_be_played_is_refused_by_name(toy_model, tmp_path):
    with pytest.raises(InputError, match="windowed windows or restates the history"):
        EnvRollouts("helpdesk", prompt="windowed")
    with pytest.raises(InputError, match="does not support top_p, repetition_penalty"):
        grpo(toy_model, tmp_path, top_p=0.9, repetition_penalty=1.1)
    with pytest.raises(InputError, match="Raise max_episode_tokens"):
        grpo(toy_model, tmp_path, EnvRollouts(ENV, max_episode_tokens=3))
    with pytest.raises(CopeError, match="The floor gave way"):
        grpo(toy_model, tmp_path, EnvRollouts(ENV, env_settings={"breaks": 1}))


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3_training"])
def test_a_reply_with_tool_calls_is_followed_by_their_results(name, tokenizer_with):
    template = Encoder(tokenizer_with(name)).template
    check_template(template)
    reply = calling(1) | {"content": "Wait.<|im_end|>"}
    result = {"role": "tool", "tool_call_id": reply["tool_calls"][0].get("id"), "content": "42"}
    messages = [{"role": "user", "content": "Hi"}, reply, result]
    mark, answer = after_reply(template, messages, 1, ())
    assert template.render(messages, (), to_reply=True).endswith("</tool_call>" + mark + answer)
    assert mark == "<|im_end|>" and "42" in answer


def test_a_template_that_drops_earlier_thoughts_is_refused(tokenizer_with):
    with pytest.raises(InputError, match="rewrites earlier turns"):
        check_template(Encoder(tokenizer_with("qwen3")).template)


def sft(folder, out, weights, trainer=WeightedSFTTrainer, **config):
    rows = [
        {"prompt": "Corridor", "completion": " left right" * length, "weight": weight}
        for length, weight in enumerate(weights, 1)
    ]
    rows, gradients = datasets.Dataset.from_list(rows), Gradients()
    made = trainer(
        without_dropout(folder),
        trl.SFTConfig(str(out), **ONE_STEP | config),
        train_dataset=rows,
        processing_class=load_tokenizer(folder),
        callbacks=[gradients],
    )
    made.train()
    return made, gradients[0]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_sft_multiplies_each_rows_loss_by_its_weight(accumulation, toy_model, tmp_path):
    weights = [0.25, 3.0, 0.0, 1.0]
    config = {"per_device_train_batch_size": 4 // accumulation, "gradient_accumulation_steps": accumulation}
    trainer, found = sft(toy_model, tmp_path, weights, **config)
    model, batch = without_dropout(toy_model), trainer.data_collator(list(trainer.train_dataset))
    logits, labels = model(batch["input_ids"]).logits[:, :-1], batch["labels"][:, 1:]
    nll = cross_entropy(logits.transpose(1, 2), labels, reduction="none").sum(dim=1)
    (nll @ torch.tensor(weights) / (labels != -100).sum()).backward()
    assert_same(found, flat(weight.grad for weight in model.parameters()))
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] > 0


def test_sft_with_equal_weights_is_trls_and_refuses_to_lose_them(toy_model, tmp_path):
    assert_same(sft(toy_model, tmp_path, [1, 1])[1], sft(toy_model, tmp_path, [5, 1], trl.SFTTrainer)[1])
    with pytest.raises(InputError, match="weight with packing"):
        sft(toy_model, tmp_path, [1, 1], packing=True)
    with pytest.raises(InputError, match="needs a `weight`"):
        sft(toy_model, tmp_path, [1, None])


@pytest.mark.slow
def test_grpo_trainer_improves_the_tiny_model_on_helpdesk(tmp_path):
    start = make_warm_start(load_recipe("helpdesk", {"seed": 200}), tmp_path / "start")
    config = QUIET | {"max_steps": 60, "learning_rate": 5e-4, "lr_scheduler_type": "constant"}
    config |= {"loss_type": "grpo", "gradient_checkpointing": False}  # as the recipe `helpdesk`
    config |= {"num_generations": 8, "per_device_train_batch_size": 64, "max_completion_length": 16}
    with closing(EnvRollouts("helpdesk")) as rollouts:
        trainer = trl.GRPOTrainer(
            str(start),
            reward_funcs=rollouts.success,
            args=trl.GRPOConfig(str(tmp_path / "run"), **config),
            train_dataset=rollouts.dataset(),
            rollout_func=rollouts,
        )
        trainer.train()
    trainer.save_model(tmp_path / "model")
    before, after = (
        evaluate("helpdesk", f"hf:{model}", temperature=1, max_new_tokens=16, concurrency=128)
        for model in (start, tmp_path / "model")
    )
    logging.info("%r\n%r", before, after)
    assert after.overall.success_rate > before.overall.success_rate + 0.05


def test_the_benchmark_of_a_step_times_both_sides(toy_model, capsys):
    bench_step.main("helpdesk", model=toy_model, steps=2, tasks=1, max_steps=1)
    ours, theirs, ratio = capsys.readouterr().out.splitlines()[-3:]
    assert "sampling 8 turns" in ours and "sampling 8 turns" in theirs
    assert float(ratio.partition("×")[0]) > 0
