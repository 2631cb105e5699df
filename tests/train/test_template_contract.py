"""Every chat template in TRL's wheel does what its row of the table in docs/chat-templates.md says."""

import re
from fnmatch import fnmatch
from pathlib import Path

import pytest

from cope_data import InputError, build
from cope_data.actions import read_action
from cope_train import show
from cope_train.tokenize.chat_template import ChatTemplate
from tests.train.families import AWKWARD, FOLDER, TOOLS, Parrot, says, tokenizer_for

PAGE = (Path(__file__).parents[2] / "docs/chat-templates.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| [^|]+ \| (`[^|]+) \| ([^|]+) \| ([^|]+) \|$", PAGE, re.M)
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))

ONE = says("assistant", "", ("book_trip", AWKWARD))
TWO = says("assistant", "", ("book_trip", {"seats": 1}), ("give_up", {}))
MESSAGE = says("assistant", "You are booked.")
OPENING = [says("system", "Be kind."), says("assistant", "Welcome."), says("user", "Book it.")]
STEPS = [ONE, says("tool", "Full."), TWO, says("tool", "Done."), says("tool", "Gone."), MESSAGE]
EMPTY_THOUGHT = r"\s|</?think>|<\|channel>thought|<channel\|>"


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Each target as the last turn of a row, and all three in one. A row is a dataset and a number."""
    log = [{"task_id": 1, "success": True, "tools": TOOLS, "messages": OPENING + STEPS}]
    single, triple = (
        build(log, tmp_path_factory.mktemp("rows") / "rows", actions=n, layout="turns", val_fraction=0).path
        for n in (1, 3)
    )
    first = next(n for n in (0, 1) if "Book it." in str(show(single, row=n)))
    alone = [(single, first + n, [target]) for n, target in enumerate([ONE, TWO, MESSAGE])]
    return [*alone, (triple, first, [ONE, TWO, MESSAGE])]


def documented(name):
    name = name.removesuffix("_training")
    [row] = [row for row in ROWS if any(fnmatch(name, each) for each in re.findall("`(.*?)`", row[0]))]
    return row[1:]


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_loss_falls_on_the_target_which_played_back_is_that_action(name, rows, tmp_path):
    tokenizer, folder, support = tokenizer_for(name), tmp_path / name, documented(name)
    tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text('{"model_type": "gpt_neox"}')
    if support == ("refused", "refused"):
        with pytest.raises(InputError, match=f"chat template of .*{name} does not render"):
            show(rows[0][0], folder)
        return
    parrot = Parrot(tokenizer)
    asked = tokenizer.apply_chat_template([says("user", "Hi?")], add_generation_prompt=True, tokenize=False)
    header = re.sub(EMPTY_THOUGHT, "", asked.partition("Hi?")[2])
    for dataset, row, targets in rows:
        stretches = show(dataset, folder, row=row).stretches
        assert [each.carries_loss for each in stretches] == [False, True] * len(targets)
        history = OPENING + STEPS[: STEPS.index(targets[0])]
        assert all(message["content"] in stretches[0].text for message in history)
        for (before, _), (marked, _), target in zip(stretches[::2], stretches[1::2], targets, strict=True):
            assert re.sub(EMPTY_THOUGHT, "", before).endswith(header)
            assert "think>" not in marked
            message, sample, _ = parrot.play(marked, history)
            assert read_action(message) == read_action(target)
            assert (message["content"].strip(), message.keys()) == (target["content"], target.keys())
            assert tokenizer.decode(sample.token_ids) == marked
            if target is targets[-1] or "gptoss" not in name:  # whose earlier turns end as a thought does
                assert sample.token_ids[-1] in parrot.stops
            if target is not MESSAGE:
                assert (read_action(target) in marked) == (support[target is TWO] == "text")


def test_the_table_names_no_template_that_is_not_there():
    named = [each for row in ROWS for each in re.findall("`(.*?)`", row[0])]
    assert named and all(any(fnmatch(name, each) for name in TEMPLATES) for each in named)


@pytest.mark.parametrize("name", ["llama3_1", "qwen3", "gemma4"])
@pytest.mark.parametrize("to_reply", [False, True])
def test_plain_words_are_rendered_as_transformers_renders_them(name, to_reply):
    tokenizer, chat = tokenizer_for(name), [OPENING[0], OPENING[2], MESSAGE, says("user", " Thanks.\n")]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=to_reply, tokenize=False)
    assert ChatTemplate(tokenizer).render(chat, (), to_reply=to_reply) == expected
