"""A model's chat template: what it renders, how it ends a turn, and where the assistant speaks."""

from collections.abc import Container, Iterator, Sequence
from datetime import datetime
from functools import lru_cache

import regex
from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import _compile_jinja_template

from cope_data._util.errors import InputError
from cope_data.episode import Message, Tool
from cope_train.tokenize.adapting import ANSWERED, ASKED, PROBE, REFUSALS, Adapter, with_schemas_as_text
from cope_train.tokenize.spellings import CALL_ENDS, CHANNELS
from cope_train.tree.prefix_tree import common_prefix

DATE = datetime(2024, 7, 26)
"""What a template that asks is told, so that a prompt is the same on every day. Llama 3.1's own default."""

_GAP = "cope7gap9e2b"


class ChatTemplate:
    """Renders with the tokenizer's template. One that cannot be used is refused here, by name."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.name = tokenizer.name_or_path
        if not (source := tokenizer.chat_template):
            raise InputError(f"{self.name} has no chat template. Use a chat or instruct model.")
        self.source: str = source if isinstance(source, str) else "".join(source.values())
        self.channels = [family for family in CHANNELS if family.sign in self.source]
        self._tokenizer, self._special = tokenizer, tokenizer.special_tokens_map
        self.adapter = Adapter(self._apply)
        answered = self.adapter.rendered([ASKED, ANSWERED])
        if PROBE not in answered:
            raise InputError(
                f"The chat template of {self.name} does not render a plain text message and its reply. "
                "Those of some image models do not: use a text model."
            )
        opening, _, closing = answered.partition(PROBE)
        parting = self.render([ASKED, ANSWERED, ASKED | {"content": _GAP}], ()).partition(PROBE)[2]
        last, earlier = self._marks(closing), self._marks(parting.partition(_GAP)[0])
        # GLM has no mark of its own, and ends a turn with the next role's.
        self._message_end = next(filter(self._ends_turn, last), closing.strip() or "".join(earlier[:1]))
        if not self._message_end:
            raise InputError(f"The chat template of {self.name} marks no end of a turn.")
        self.call_end = next((end for end in CALL_ENDS if end in self.source), self._message_end)
        self.closings = {self._message_end, self.call_end, *earlier[:1]}
        """The marks that may end an assistant's turn in a rendering."""
        self.stops = set(filter(self._ends_turn, self.closings))
        """Those at which a sampler stops. gpt-oss ends a thought as it ends an earlier turn."""
        self._lead = self._find_lead(opening)
        self._blank_ending = self.render([ASKED | {"content": _GAP}, ANSWERED], ()).rpartition(_GAP)[2]

    def render(self, messages: Sequence[Message], tools: Sequence[Tool], *, to_reply: bool = False) -> str:
        """The conversation as text; with `to_reply`, up to where the model would start to write."""
        if tools and not self.adapter.takes_schemas:
            messages, tools = with_schemas_as_text(messages, tools), ()
        try:
            return self._apply(self.adapter.adapt(messages), tools, to_reply)
        except REFUSALS as error:
            if tools:  # some take only the schemas that their authors foresaw
                return self.render(with_schemas_as_text(messages, tools), (), to_reply=to_reply)
            raise InputError(
                f"The chat template of {self.name} refuses this conversation: {error}"
            ) from error

    def locate(
        self, prompt: Sequence[Message], completion: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The rendered whole, and the characters of each assistant turn in `completion`, with its end mark.

        The completion alternates between the assistant and the user. A second rendering has blanks in place
        of the assistant's turns. What the two share is the template's own text, such as headers and Qwen3's
        empty thought, and the rest is what the assistant says.
        """
        fillers = [*(message["content"] for message in completion[1::2]), ""]
        turns = [each | {"content": _GAP} if n % 2 else each for n, each in enumerate(completion)]

        def parts_with(blanks: Container[int]) -> list[str]:
            blanked = [ANSWERED if n in blanks else each for n, each in enumerate(turns)]
            return self.render([*prompt, *blanked], tools).split(_GAP)

        text, places, said = "", [], parts_with(())
        blanks = self._blank_from(said, turns[0]) or parts_with(range(0, len(turns), 2))
        parts = zip(said, blanks, turns[::2], fillers, strict=True)
        for number, (part, blank, reply, filler) in enumerate(parts):
            if not part.startswith(opening := self._before_blank(blank)):
                # The turn fills in a thought that a blank leaves empty, or a call changes what follows it.
                opening = (
                    self._before_blank(parts_with([2 * number])[number])
                    if number
                    else self.render(prompt, tools, to_reply=True)
                )
            start = len(opening) if part.startswith(opening) else common_prefix(part, opening)
            own_end = self.call_end if reply.get("tool_calls") else self._message_end
            ends = [at + len(mark) for mark in self.closings if (at := part.rfind(mark, start)) >= 0]
            if not ends and not filler:  # GLM leaves the end of a turn to the next one's header
                part += own_end
                ends = [len(part)]
            if not ends or max(ends) <= start + 1:
                raise InputError(
                    f"Cannot find the assistant's turn in what the chat template of {self.name} renders, "
                    f"which ends {part[-200:]!r}."
                )
            places.append((len(text) + start, len(text) + max(ends)))
            text += part + filler
        return text, places

    def locate_observations(
        self, history: Sequence[Message], observations: Sequence[Message], tools: Sequence[Tool]
    ) -> tuple[str, list[tuple[int, int]]]:
        """The rendered whole, and the characters of each observation that has any."""
        text = self.render([*history, *observations], tools)
        blanked = [each | {"content": PROBE} if each["content"] else each for each in observations]
        opening, *frames = self.render([*history, *blanked], tools).split(PROBE)
        return text, [(start, stop) for start, stop in _between(frames, text, len(opening)) if start < stop]

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool], to_reply: bool = False) -> str:
        source = _undated(self._tokenizer.get_chat_template(tools=list(tools) or None))
        options = {"tools": list(tools) or None, "documents": None, "add_generation_prompt": to_reply}
        text: str
        if messages and not tools and all(len(each) == 2 and each["content"] for each in messages):
            # Only roles and words: transformers would change nothing, and take far longer than the template.
            text = _compile_jinja_template(source).render(messages=list(messages), **options, **self._special)
        else:
            text = self._tokenizer.apply_chat_template(
                list(messages), chat_template=source, tokenize=False, **options
            )
        return text

    def _blank_from(self, parts: Sequence[str], reply: Message) -> list[str] | None:
        """Spares the second rendering where a lone reply of plain words stands just as a blank would."""
        if len(parts) > 1 or reply.keys() != ANSWERED.keys():
            return None
        ending = self._blank_ending.replace(PROBE, reply["content"])
        return [parts[0].removesuffix(ending) + self._blank_ending] if parts[0].endswith(ending) else None

    def _before_blank(self, text: str) -> str:
        return text.rpartition(PROBE)[0].removesuffix(self._lead)

    def _marks(self, text: str) -> list[str]:
        """Its added tokens and its tags, in order."""
        added = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in text]
        patterns = map(regex.escape, sorted(added, key=len, reverse=True))
        return list(regex.findall("|".join([*patterns, r"<[^<>\s]+>"]), text))

    def _ends_turn(self, mark: str) -> bool:
        return not any(regex.fullmatch(family.markup, mark) for family in self.channels)

    def _find_lead(self, opening: str) -> str:
        """What the model itself writes before a message, such as its channel. An empty thought is not."""
        prompt = self.render([ASKED], (), to_reply=True)
        lead = opening.removeprefix(prompt) if opening.startswith(prompt) else ""
        return "" if "</think>" in lead else lead


@lru_cache
def _undated(source: str) -> str:
    """The template behind a macro that hides its clock and tells `DATE`. It can be passed no function."""
    if "strftime_now" not in source:
        return source
    fields = {f"%{code}": DATE.strftime(f"%{code}") for code in "aAbBcdDeFHIjmMpSTwxXyYzZ"}
    fields |= {f"%-{code}": str(int(fields[f"%{code}"])) for code in "deHIjmMS"}
    filled = "".join(f" | replace({code!r}, {text!r})" for code, text in fields.items())
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + source


def _between(frames: Sequence[str], text: str, start: int) -> Iterator[tuple[int, int]]:
    """The stretch of the text before each of the frames, which follow each other from `start` on."""
    for number, frame in enumerate(frames, 1):
        stop = text.rfind(frame, start) if number == len(frames) else text.find(frame, start)
        yield start, stop
        start = stop + len(frame)
