"""Replies as models really write them, which is not always as their templates do."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from trl.chat_template_utils import add_response_schema

import cope_train
from cope_data import InputError
from cope_envs.envs.appworld.prompt import CodePrompt
from cope_envs.envs.tau2.prompt import ToolPrompt
from cope_envs.prompts.calls import Call, Malformed, read_move
from tests.train.families import TOOLS, Parrot, says, tokenizer_for

BOOK = Call("book_trip", {"seats": 3, "zip": "75001"})
ARGUMENTS = json.dumps(BOOK.arguments)
JSON = f'<tool_call>{{"name": "book_trip", "arguments": {ARGUMENTS}}}</tool_call>'
XML = (
    "<tool_call>\n<function=book_trip>\n<parameter=seats>\n3\n</parameter>\n"
    "<parameter=zip>\n75001\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>book_trip<arg_key>seats</arg_key><arg_value>3</arg_value>"
    "<arg_key>zip</arg_key><arg_value>75001</arg_value></tool_call>"
)
LLAMA = f'{{"name": "book_trip", "parameters": {ARGUMENTS}}}'
MISTRAL = f"[TOOL_CALLS]book_trip[ARGS]{ARGUMENTS}"
HARMONY = f"<|channel|>commentary to=functions.book_trip <|constrain|>json<|message|>{ARGUMENTS}"
PREAMBLE = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
GEMMA = '<|tool_call>call:book_trip{seats:3,zip:<|"|>75001<|"|>}<tool_call|>'

# How the model opens a thought, how it closes it, a call, and the end of its turn.
FAMILIES = {
    "qwen2_5": ("<think>", "</think>", JSON, "<|im_end|>"),
    "qwen3": ("<think>\n", "\n</think>\n\n", JSON, "<|im_end|>"),
    "qwen3_thinking_2507": ("", "\n</think>\n\n", JSON, "<|im_end|>"),
    "qwen3_5_think": ("", "\n</think>\n\n", XML, "<|im_end|>"),
    "nemotron_3_nano": ("", "</think>", XML, "<|im_end|>"),
    "glm4_7": ("", "</think>", GLM, "<|observation|>"),
    "llama3_1": ("<thinking>", "</thinking>", LLAMA, "<|eot_id|>"),
    "mistral_large_4": ("[THINK]", "[/THINK]", MISTRAL, "</s>"),
    "gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", HARMONY, "<|call|>"),
    "gemma4": ("<|channel>thought\n", "<channel|>", GEMMA, "<|tool_response>"),
}


@cache
def parrot(name, from_trl=False):
    """TRL's trainers save a tokenizer with a response template of theirs."""
    tokenizer = tokenizer_for(name)
    return Parrot(add_response_schema(tokenizer) if from_trl else tokenizer)


def move(model, text):
    """What tau2 makes of the reply, which must also fit into the next prompt."""
    message = model.play(text).message
    model.play("", [says("user", "Hi."), message, *ToolPrompt().observe("So.", message)])
    return read_move(ToolPrompt().parse(message), TOOLS)


@pytest.mark.parametrize(
    ("name", "from_trl"), [(name, own) for name in FAMILIES for own in sorted({False, "mistral" not in name})]
)
def test_a_thought_never_acts_and_a_call_acts_only_whole(name, from_trl):
    model, (opens, closes, call, end) = parrot(name, from_trl), FAMILIES[name]
    thought = f"{opens}I could {call.replace('book_trip', 'give_up')} now.\nAction: give_up"
    assert move(model, thought + closes + call + end) == ("", [BOOK])
    for cut in (thought, thought[:-25], thought + closes):
        assert move(model, cut) == ("", [])
    assert move(model, f"{opens}I could {call} now.{end}") == ("", [])
    for broken in (call[: call.index("75001")], call[: call.index("75001")] + end):
        words, [attempt] = move(model, thought + closes + broken)
        assert not words and isinstance(attempt, Malformed)


@pytest.mark.parametrize(
    ("name", "text", "words", "calls"),
    [
        ("llama3_1", f"<|python_tag|>{LLAMA}; {LLAMA}<|eot_id|>", "", [BOOK, BOOK]),
        ("llama3_1", '{"name": "Ann", "age": 3}<|eot_id|>', '{"name": "Ann", "age": 3}', []),
        ("qwen2_5", f"{LLAMA}<|im_end|>", LLAMA, []),
        ("qwen3", f"One moment.\n{JSON}\n{JSON}\n<|im_end|>", "One moment.", [BOOK, BOOK]),
        ("qwen3", f"Not {JSON}</think>No.<|im_end|>", "No.", []),
        ("qwen3", f"{JSON}<think>Also {JSON}", "", [BOOK]),
        ("qwen3", 'Say "<think>" to me.<|im_end|>', 'Say "<think>" to me.', []),
        ("qwen3_coder", XML.removeprefix("<tool_call>\n") + "<|im_end|>", "", [BOOK]),
        ("mistral_v3", f'[TOOL_CALLS] [{{"name": "book_trip", "arguments": {ARGUMENTS}}}]</s>', "", [BOOK]),
        ("gptoss", "<|channel|>final<|message|>No.<|end|><|start|>user<|message|>Why?", "No.", []),
        ("gptoss", f"{PREAMBLE}{HARMONY}<|call|>", "Wait.", [BOOK]),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|channel|>final<|message|>No.<|return|>", "", []),
        ("gptoss", "<|channel|>commentary to=functions.book", "", []),
        ("gptoss", "<|channel|>anal", "", []),
    ],
)
def test_other_spellings(name, text, words, calls):
    assert move(parrot(name), text) == (words, calls)


def test_a_broken_argument_is_not_left_out_of_a_call():
    words, [attempt] = move(parrot("qwen3_coder"), XML.replace("</parameter>", "", 1) + "<|im_end|>")
    assert not words and isinstance(attempt, Malformed)


def test_an_argument_with_no_declared_type_is_read_as_a_literal():
    reply = parrot("qwen3_coder").play(XML.replace("3", "[1, True]") + "<|im_end|>", tools=())
    assert reply.message["tool_calls"][0]["function"]["arguments"] == '{"seats": [1, true], "zip": 75001}'


def test_a_thought_is_kept_where_the_history_would_show_it():
    text = "<think> Hm. </think>\n<action>go</action>"
    assert parrot("qwen2_5").play(text + "<|im_end|>").message == says("assistant", text)
    kept_apart = says("assistant", "<action>go</action>", reasoning_content="Hm.")
    assert parrot("qwen3").play(text + "<|im_end|>").message == kept_apart
    assert move(parrot("qwen3_5_think"), "Perhaps.\nAction: go<|im_end|>") == ("", [])


def test_code_drafted_in_a_thought_that_is_never_closed_does_not_run():
    code = "```python\napis.venmo.pay(100)\n```"

    def action(text):
        return CodePrompt().parse(parrot("qwen3_5_think").play(text + "<|im_end|>", tools=()).message)

    assert action(code) == action(f"Hm.</think>Paying.\n{code}") == "apis.venmo.pay(100)"
    assert action(f"I could run\n{code}\nbut should not.") == action(f"{code}\nor\n{code}") == ""


def test_a_reply_stuck_in_a_loop_counts_as_cut_off_but_many_calls_do_not():
    model = parrot("qwen3_coder")
    assert move(model, XML * 100 + "<|im_end|>") == ("", [BOOK] * 100)
    assert "tool_calls" not in model.play(XML * 200 + "<|im_end|>").message
    assert move(parrot("qwen3"), "<think></think>" * 2000 + JSON + "<|im_end|>") == ("", [])


PIECES = sorted({piece for family in FAMILIES.values() for piece in family} | {"go", "\n", '"', "{", "}"})


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sampled_from(list(FAMILIES)), st.lists(st.sampled_from(PIECES), max_size=6), st.integers(0, 40))
def test_any_reply_is_read_and_can_be_rendered_again(name, pieces, cut):
    words, _ = move(parrot(name), "".join(pieces)[: -cut or None])
    assert FAMILIES[name][3] not in words


NOVEL = (
    "{% for m in messages %}<|{{ m.role }}|>"
    "{% if m.reasoning_content %}(( {{ m.reasoning_content }} )){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}RUN {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def test_an_unknown_format_is_refused_by_name_until_its_tokenizer_says_how_to_read_it():
    tokenizer = tokenizer_for("novel", NOVEL)
    with pytest.raises(InputError, match=r"replies of novel.*a thought as '\(\("):
        Parrot(tokenizer).play("go", tools=())
    fields = {"reasoning_content": {"open": "((", "close": "))"}, "content": {"close": "<|end|>"}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    assert Parrot(tokenizer).play("((Hm))go", tools=()).message["content"] == "go"
    with pytest.raises(InputError, match=r"replies of novel.*a tool call as 'RUN"):
        Parrot(tokenizer).play("go")
    function = {"name": "{name}", "arguments": "{content}"}
    fields["tool_calls"] = {"open_pattern": r"RUN (?P<name>\w+)", "close": ";", "content": "json"}
    fields["tool_calls"] |= {"repeats": True, "transform": {"type": "function", "function": function}}
    assert move(Parrot(tokenizer), f"((RUN give_up {{}};))RUN book_trip {ARGUMENTS};<|end|>") == ("", [BOOK])


@pytest.fixture
def unreadable_calls(tmp_path):
    """A model with no weights, so that only a refusal before they are loaded can name its calls."""
    template = NOVEL.replace("m.reasoning_content", "false")
    tokenizer_for("novel", template).save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"model_type": "gpt_neox"}')
    return tmp_path / "model"


def test_train_refuses_unreadable_calls_before_it_loads_weights(unreadable_calls, tmp_path):
    small = {"model": unreadable_calls, "sampler": "hf", "eval.every": 0, "check_memory": False}
    with pytest.raises(InputError, match="a tool call as 'RUN"):
        cope_train.train("tau2", tmp_path / "run", env_settings={"customer": "scripted"}, **small)
    with pytest.raises(InputError, match="Cannot load"):
        cope_train.train("helpdesk", tmp_path / "run", **small)
