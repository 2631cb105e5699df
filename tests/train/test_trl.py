"""The export in another trainer: real chat templates, and TRL's SFTTrainer as the card sets it up."""

import json
import re
from functools import partial

import datasets
import pytest
import trl

from cope_data import build, export, import_logs, read_episodes
from cope_data.dataset.loading import Dataset
from cope_train import fit, show
from cope_train.engine.models import without_progress_bars
from scripts import bench_fit
from tests.logs import agent, record, six_tasks, write_log

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": own}}}
    for name, own in {"f": {"a": {"type": "number"}}, "g": {"b": {"type": "string"}}, "h": {}}.items()
]
CALLS = [("f", {"a": 0.3}), ("g", {"b": "é"}), ("h", {})]
SPELLED = [json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in CALLS]
WORDS = ["look", "take mug 1", "go"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    records = [
        record(*(agent("Hm.", call) for call in CALLS), tools=TOOLS),
        record(*(f"<think>So.</think>{action}" for action in WORDS)),
    ]
    return import_logs(write_log(folder / "log.jsonl", records), folder / "store").store


@pytest.fixture(scope="module", params=["qwen2_5", "qwen3"])
def model(request, tmp_path_factory, tokenizer_with, small_model):
    folder, tokenizer = tmp_path_factory.mktemp(request.param), tokenizer_with(request.param)
    with without_progress_bars():
        small_model(len(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_tools_and_arguments_survive_the_store_and_our_trainers_rendering(store, model, tmp_path):
    assert list(next(read_episodes(store)).tools) == TOOLS
    dataset = build(store, tmp_path / "dataset", val_fraction=0).path
    assert list(next(Dataset(dataset).episodes("train")).episode.tools) == TOOLS
    rendered = show(dataset, model, row=0)
    assert "\n".join(map(json.dumps, TOOLS)) in str(rendered)
    targets = [text for text, carries_loss in rendered.stretches if carries_loss]
    assert targets == [f"<tool_call>\n{call}\n</tool_call><|im_end|>" for call in SPELLED]


@pytest.mark.filterwarnings("ignore:.pin_memory")
@pytest.mark.parametrize("layout", ["list", "turns"])
def test_the_cards_code_trains_with_loss_on_the_targets_alone(layout, store, model, tmp_path, monkeypatch):
    dataset = build(store, tmp_path / "dataset", val_fraction=0, layout=layout).path
    (code,) = re.findall(r"```python\n(.*?)```", (dataset / "README.md").read_text(encoding="utf-8"), re.S)
    # The card's code runs as it stands. Only the size of the run is chosen for it.
    monkeypatch.setattr(trl, "SFTConfig", partial(trl.SFTConfig, max_steps=1, per_device_train_batch_size=1))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {"DATASET": str(dataset), "MODEL": model})

    trainer = names["trainer"]
    assert trainer.state.global_step == 1 and trainer.state.log_history[-1]["train_loss"] > 0
    batch = trainer.data_collator(list(trainer.train_dataset))
    decode = trainer.processing_class.decode
    frame = "<tool_call>{}</tool_call>" if layout == "list" else "<tool_call>\n{}\n</tool_call>"
    between = "\n" if layout == "list" else "<|im_end|>\n"
    assert [decode(labels[labels != -100]) for labels in batch["labels"]] == [
        between.join([*actions, "<end>"][step : step + 3]) + "<|im_end|>\n"
        for actions in (list(map(frame.format, SPELLED)), WORDS)
        for step in range(3)
    ]
    last_of_the_calls = decode(batch["input_ids"][2])
    assert "\n".join(map(json.dumps, TOOLS)) in last_of_the_calls and SPELLED[0] in last_of_the_calls


@pytest.mark.filterwarnings("ignore:.pin_memory")
def test_exported_messages_train_with_loss_on_the_agents_turns(store, model, tmp_path):
    folder = export(store, tmp_path / "chats", format="messages", val_fraction=0).path
    chats = datasets.load_dataset(str(folder), split="train", cache_dir=str(tmp_path / "cache"))
    config = trl.SFTConfig(
        str(tmp_path / "run"),
        max_steps=1,
        max_length=None,
        assistant_only_loss=True,
        bf16=False,
        save_strategy="no",
    )
    trainer = trl.SFTTrainer(model, config, train_dataset=chats)
    assert trainer.train().training_loss > 0
    batch = trainer.data_collator(list(trainer.train_dataset))
    decode = trainer.processing_class.decode
    calls, words = (decode(labels[labels != -100]) for labels in batch["labels"])
    assert all(call in calls for call in SPELLED[1:]) and all(action in words for action in WORDS)
    assert "seen" not in calls + words
    assert "\n".join(map(json.dumps, TOOLS)) in decode(batch["input_ids"][0])


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_benchmark_finds_the_same_targets_and_loss_as_trl(env_settings, capsys):
    bench_fit.main(data_dir=env_settings("alfworld")["data_dir"], episodes=1, policy="expert")
    assert "× as fast, on" in capsys.readouterr().out


def test_our_trainer_takes_a_resampled_dataset(model_folder, tmp_path):
    built = build(write_log(tmp_path / "log.jsonl", six_tasks()), tmp_path / "d", val_fraction=0)
    assert len(fit(built.path, model_folder, tmp_path / "model", batch_size=1).metrics) == 3
