import json
from datetime import date

import pytest

from cope_data import InputError, read_episodes
from cope_data.dataset.loading import Dataset
from cope_train.tokenize.chat_template import ChatTemplate
from cope_train.tokenize.encoder import Encoder
from tests.logs import TOOLS, agent, record, tool_record, user, write_log
from tests.train.families import says, tokenizer_for

TEMPLATES = ["smollm2", "qwen2_5", "qwen3", "llama3_1"]


def said(tokenizer, branch):
    return [tokenizer.decode(branch.tokens()[span.start : span.end]) for span in branch.spans]


def forecasts(folder, tokenizer):
    dataset, encoder = Dataset(folder), Encoder(tokenizer)
    return [
        (episode, row, encoder.forecast(episode, row, dataset.manifest.wording, weight))
        for episode, rows, weight in dataset.episodes("train")
        for row in rows
    ]


@pytest.mark.parametrize("layout", ["list", "turns"])
@pytest.mark.parametrize("template", TEMPLATES)
def test_each_target_calls_name_and_arguments_carry_loss(template, layout, tokenizer_with, dataset_in):
    tokenizer, checked = tokenizer_with(template), 0
    for episode, row, branch in forecasts(dataset_in[layout], tokenizer):
        texts = said(tokenizer, branch)
        assert len(texts) == len(row.targets) + row.ends
        assert not any(word in "".join(texts) for word in ("Next?", "think>", "assistant", "Checking"))
        for step, text in zip(row.targets, texts, strict=False):
            for call in episode.messages[episode.turns[step].message].get("tool_calls", []):
                assert (
                    f'"{call["function"]["name"]}"' in text and f": {call['function']['arguments']}}}" in text
                )
                checked += 1
    assert checked == 20


@pytest.mark.parametrize(
    ("template", "spelled"),
    [
        ("smollm2", '<tool_call>{"name": "find_order", "arguments": {"order": "W17"}}</tool_call><|im_end|>'),
        (
            "qwen2_5",
            '<tool_call>\n{"name": "find_order", "arguments": {"order": "W17"}}\n</tool_call><|im_end|>',
        ),
        (
            "qwen3",
            '<tool_call>\n{"name": "find_order", "arguments": {"order": "W17"}}\n</tool_call><|im_end|>',
        ),
        ("llama3_1", '{"name": "find_order", "parameters": {"order": "W17"}}<|eot_id|>'),
    ],
)
def test_a_call_is_spelled_by_the_template_or_else_as_text(template, spelled, tokenizer_with, dataset_in):
    tokenizer = tokenizer_with(template)
    _, _, branch = forecasts(dataset_in["turns"], tokenizer)[0]
    assert said(tokenizer, branch)[0] == spelled
    assert '"share"' in tokenizer.decode(branch.tokens()[: branch.spans[0].start])  # from a schema


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "gemma", "gptoss"])
def test_one_rendering_finds_a_reply_where_two_do(template, monkeypatch):
    template = ChatTemplate(tokenizer_for(template))
    texts = ["go\n<end>", " end ", "hm</think>go", "<think>\nhm\n</think>\n\ngo"]
    replies = [*(says("assistant", text) for text in texts), says("assistant", "go", reasoning_content="hm")]
    found = [template.locate([user("Hi.")], [reply], ()) for reply in replies]
    monkeypatch.setattr(template, "_blank_from", lambda *_: None)
    assert found == [template.locate([user("Hi.")], [reply], ()) for reply in replies]


def test_each_line_of_a_list_is_a_span(tokenizer_with, dataset_in):
    tokenizer = tokenizer_with("qwen3")
    _, _, branch = forecasts(dataset_in["list"], tokenizer)[-2]
    assert said(tokenizer, branch) == ["go\n", "end\n", "<end><|im_end|>"]
    assert tokenizer.decode(branch.tokens()[: branch.spans[0].start]).endswith(
        "assistant\n<think>\n\n</think>\n\n"
    )


@pytest.mark.parametrize(
    ("template", "reply", "trained"),
    [
        ("qwen2_5", "<think>so</think>go", "<think>so</think>go<|im_end|>"),
        ("qwen3", "<think>so</think>go", "<think>\nso\n</think>\n\ngo<|im_end|>"),
        ("qwen3", "go", "go<|im_end|>"),
        ("smollm2", "say <|im_end|> twice", "say <|im_end|> twice<|im_end|>"),
    ],
)
def test_an_own_turn_is_trained_with_its_thought(template, reply, trained, tokenizer_with, tmp_path):
    (episode,) = read_episodes(write_log(tmp_path / "log.jsonl", [record(reply)]))
    tokenizer = tokenizer_with(template)
    assert said(tokenizer, Encoder(tokenizer).own_turn(episode, episode.turns[0], 1.0)) == [trained]


@pytest.mark.parametrize("template", TEMPLATES)
def test_encoding_turn_by_turn_gives_the_tokenizers_own_ids_on_a_real_log(
    template, tokenizer_with, test_data
):
    tokenizer = tokenizer_with(template)
    encoder = Encoder(tokenizer)
    for episode in list(read_episodes(test_data / "logs/tau2/gpt-4.1_retail.json"))[:5]:
        text = encoder.template.render(episode.messages, TOOLS)
        assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False, verbose=False)
        assert all(name in text for turn in episode.turns for name in turn.calls)


@pytest.mark.parametrize("template", ["llama3_2", "gptoss", "mistral_medium_3_5_v2", "muse_spark"])
def test_a_template_that_reads_the_clock_is_always_given_one_date(template):
    text = ChatTemplate(tokenizer_for(template)).render([user("Hi.")], ())
    assert "26 Jul 2024" in text or "2024-07-26" in text
    assert not any(date.today().strftime(form) in text for form in ("%d %b %Y", "%Y-%m-%d"))


def test_strict_alternation_gets_every_message_in_a_users_turn():
    calling = says("assistant", "", ("give_up", {}))
    messages = [says("system", "Be kind."), user("Hi."), calling, says("tool", "No."), user("Forecast.")]
    assert ChatTemplate(tokenizer_for("gemma")).render(messages, ()) == (
        "<s><start_of_turn>user\nBe kind.\n\nHi.<end_of_turn>\n"
        '<start_of_turn>model\n<tool_call>{"name": "give_up", "arguments": {}}</tool_call><end_of_turn>\n'
        "<start_of_turn>user\n<tool_response>No.</tool_response>\n\nForecast.<end_of_turn>\n"
    )


COUNTS_TURNS = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('Alternate.') }}{% endif %}"
    "{% endfor %}{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
    "{% elif m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}</s>"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


def test_where_only_a_result_may_follow_a_call_the_user_speaks_in_it():
    template, calling = ChatTemplate(tokenizer_for("own", COUNTS_TURNS)), says("assistant", "", ("go", {}))
    prompt = [user("Hi."), calling, says("tool", "No."), user("Forecast.")]
    text, places = template.locate(prompt, [calling, user("Next?"), says("assistant", "Bye.")], ())
    call = '[TOOL_CALLS][{"name": "go", "arguments": {}}]</s>'
    assert text.endswith(f"[RESULT]No.\n\nForecast.[/RESULT]{call}[RESULT]Next?[/RESULT]Bye.</s>")
    assert [text[start:end] for start, end in places] == [call, "Bye.</s>"]


def test_a_template_that_refuses_a_conversation_says_why():
    with pytest.raises(InputError, match=r"qwen3_6 refuses this conversation: No user query"):
        ChatTemplate(tokenizer_for("qwen3_6")).render([says("system", "Alone.")], ())


@pytest.mark.parametrize("template", ["glm4_7", "gptoss", "gemma3", "gemma4", "mistral_large_4"])
def test_other_families_are_cut_at_their_turns_and_mark_what_the_env_answered(template):
    tokenizer = tokenizer_for(template)
    encoder, (episode,) = Encoder(tokenizer), read_episodes([tool_record("W17")])
    branch = encoder.observation(episode, 0)
    answer = episode.messages[episode.turns[0].message + 1]["content"]
    assert said(tokenizer, branch)[0] in (answer, json.dumps(answer)[1:-1])
    assert len(branch.pieces) > 1
    text = encoder.template.render(episode.messages, episode.tools)
    assert encoder.encode(text) == tokenizer.encode(text, add_special_tokens=False)


def test_arguments_that_are_no_json_object_stay_as_written(tokenizer_with):
    broken = agent("", ("pay", {}))
    broken["tool_calls"][0]["function"]["arguments"] = "{amount: 5"
    assert '"arguments": "{amount: 5"' in ChatTemplate(tokenizer_with("qwen3")).render(
        [user("hi"), broken], ()
    )


@pytest.mark.parametrize("asking", ['"%A %-d %B %Y"', "form", "format=form"])
def test_the_date_is_fixed_however_a_template_asks_for_it(asking):
    clock = '{% set form = "%A %-d %B %Y" %}{{ strftime_now(' + asking + ") }}."
    template = ChatTemplate(tokenizer_for("dated", clock + tokenizer_for("qwen2_5").chat_template))
    assert template.render([says("user", "Hi.")], ()).startswith("Friday 26 July 2024.")
