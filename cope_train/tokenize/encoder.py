"""Episodes as token branches with exact loss masks."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Literal, NamedTuple

from transformers import PreTrainedTokenizerBase

from cope_data._util.errors import InputError
from cope_data.episode import Episode, Turn
from cope_data.forecast import Row, Wording
from cope_train.tokenize.chat_template import ChatTemplate
from cope_train.tokenize.replies import ReplyReader
from cope_train.tree.prefix_tree import Branch, Span


class _Piece(NamedTuple):
    """The tokens of a text up to and including an end of turn."""

    ids: Sequence[int]
    ends: Sequence[int]
    """The character at which each token ends."""
    characters: int


class Label(NamedTuple):
    """What a span's loss is reported under."""

    loss: Literal["forecast", "imitation", "observation"]
    kind: str
    ahead: int = 1
    """1 for the action to take now, 2 for the one after it."""


class Encoder:
    """Gives the tokens that the tokenizer would give each whole rendering, but encodes a turn only once."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not tokenizer.is_fast:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} gives no offsets, which loss masks need."
            )
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer)
        self._piece = lru_cache(maxsize=1 << 16)(self._encode_piece)
        # No token reaches across an added one, so only there can a text be cut.
        cuts = sorted(self.template.closings & tokenizer.get_added_vocab().keys())
        self._cuts = re.compile(f"({'|'.join(map(re.escape, cuts))})") if cuts else None

    @cached_property
    def replies(self) -> ReplyReader:
        return ReplyReader(self.template, getattr(self.tokenizer, "response_template", None))

    def encode(self, text: str) -> list[int]:
        return list(chain.from_iterable(piece.ids for piece in self._pieces(text)))

    def decode(self, tokens: Iterable[int]) -> str:
        """Exactly: some tokenizers would by default take the space out of `cd .`."""
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def forecast(self, episode: Episode, row: Row, wording: Wording, weight: float) -> Branch:
        """A row, with a span for each action that it forecasts and for the end mark."""
        prompt, completion = wording.prompt(episode, row), wording.completion(episode, row)
        text, places = self.template.locate(prompt, completion, episode.tools)
        if wording.layout == "list":
            start, end = places[0]
            lines = [index + 1 for index in range(start, end) if text[index] == "\n"]
            places = list(pairwise([start, *lines[: completion[0]["content"].count("\n")], end]))
        labels = (Label("forecast", episode.kind, ahead) for ahead in range(1, len(places) + 1))
        return self._branch(text, places, weight, labels)

    def own_turn(self, episode: Episode, turn: Turn, weight: float) -> Branch:
        """A turn as the agent wrote it, thought and all, after the history as the agent saw it."""
        history, reply = episode.context(turn), episode.messages[turn.message]
        text, places = self.template.locate(history, [reply], episode.tools)
        return self._branch(text, places, weight, [Label("imitation", episode.kind)])

    def observation(self, episode: Episode, step: int) -> Branch | None:
        """What the env answered to a step, if anything, with a weight of 1."""
        turn, end = episode.turns[step], None
        for after in episode.turns[step + 1 : step + 2]:
            end = after.message if after.start == turn.start else after.start
        history, answers = (
            episode.messages[turn.start : turn.message + 1],
            episode.messages[turn.message + 1 : end],
        )
        text, places = self.template.locate_observations(history, answers, episode.tools)
        labels = [Label("observation", episode.kind)] * len(places)
        return self._branch(text, places, 1.0, labels) if places else None

    def _branch(
        self, text: str, places: Sequence[tuple[int, int]], weight: float, labels: Iterable[Label]
    ) -> Branch:
        pieces = self._pieces(text[: places[-1][1]])

        def tokens_before(character: int) -> int:
            """A token that straddles the character counts as after it."""
            count = 0
            for piece in pieces:
                if character < piece.characters:
                    return count + bisect_right(piece.ends, character)
                count, character = count + len(piece.ids), character - piece.characters
            return count

        spans = [
            Span(tokens_before(start), tokens_before(end), weight, label)
            for (start, end), label in zip(places, labels, strict=True)
        ]
        return Branch([piece.ids for piece in pieces], spans)

    def _pieces(self, text: str) -> list[_Piece]:
        if not self._cuts:
            return [self._encode_piece(text, "")]
        parts = self._cuts.split(text)
        turns, ends = parts[::2], parts[1::2]
        return [
            self._piece(turn + end, before)
            for before, turn, end in zip(["", *ends], turns, [*ends, ""], strict=True)
            if turn or end
        ]

    def _encode_piece(self, text: str, context: str) -> _Piece:
        """Some tokenizers treat a text's start apart, so a later piece is encoded behind an end token."""
        skipped = 1 if context else 0
        encoded = self.tokenizer(
            context + text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        ends = (end - len(context) for _, end in encoded["offset_mapping"][skipped:])
        return _Piece(array("i", encoded["input_ids"][skipped:]), array("i", ends), len(text))
