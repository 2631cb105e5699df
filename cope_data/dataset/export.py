"""`cope export`: whole successful chats, balanced and split as a dataset is, for fine-tuning (SFT)."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import msgspec

from cope_data._util.arguments import takes
from cope_data._util.errors import InputError, plural
from cope_data._util.files import as_path, atomic_folder, contents, locked, refuse_foreign
from cope_data._util.progress import log
from cope_data.balance.found_kinds import SearchableSource
from cope_data.balance.splits import TRAIN, VALIDATION
from cope_data.dataset.chat_formats import (
    WRITERS,
    ChatFormat,
    Line,
    chats_to_train_on,
    has_uneven_messages,
    sharegpt_info,
    with_uneven_messages,
)
from cope_data.dataset.output import OutputArguments, Written
from cope_data.dataset.planning import OutputPlan, in_order_read, make_plan
from cope_data.dataset.reading_pass import read_outcomes
from cope_data.encoded import decoded
from cope_data.episode import Episode
from cope_data.forecast import Row, Targets
from cope_data.logs.sources import Sources
from cope_data.redaction import Redactor
from cope_data.settings import ExportSettings

_FILES = {split: f"{split}.jsonl" for split in (TRAIN, VALIDATION)}
_INFO = "dataset_info.json"
_OURS = {*_FILES.values(), _INFO}
_FEWEST_FOR_OPENAI = 10


@dataclass(frozen=True)
class ExportArguments(ExportSettings, OutputArguments):
    pass


@dataclass(frozen=True, repr=False)
class Exported(Written):
    """Fine-tuning files on disk, and the mix of each split, in which a row is a turn to train on."""

    format: ChatFormat
    chats: dict[str, int]
    """The lines of each split's file, copies included."""

    def summary(self) -> str:
        files = " and ".join(f"{plural(n, 'chat')} to {self.path / _FILES[s]}" for s, n in self.chats.items())
        return f"Wrote {files}, in the {self.format} format."


@takes(ExportArguments)
def export(args: ExportArguments) -> Exported:
    """Write the successful episodes of logs or stores as whole chats, for supervised fine-tuning (SFT)."""
    source, out = SearchableSource(args.sources, args), as_path(args.out)
    with locked(out):
        earlier = [path for path in contents(out) if path.name in _OURS]
        refuse_foreign(
            out, "an export", lambda path: path.name in _OURS or (bool(earlier) and path.name[0] == ".")
        )
        if earlier and not args.overwrite:
            raise InputError(f"{out} already holds {earlier[-1].name}. Pass --overwrite to replace it.")
        _refuse_own_input(args.sources, out)
        with atomic_folder(out) as draft, TemporaryFile(dir=draft) as spill:
            exported = _write(draft, spill, source, args)
            # First, so that no kill leaves a new train beside a validation that holds its tasks.
            for path in earlier:
                if path.name != _FILES[TRAIN]:
                    path.unlink()
    for warning in exported.warnings:
        log.warning(warning)
    return exported


def _refuse_own_input(sources: Sources, out: Path) -> None:
    """A user's log may well be called train.jsonl."""
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, str | PathLike) and as_path(source).resolve().is_relative_to(out.resolve()):
            raise InputError(
                f"{source} is in the output folder, where it would be replaced. Choose another --out."
            )


def _write(draft: Path, spill: IO[bytes], source: SearchableSource, args: ExportArguments) -> Exported:
    targets = Targets(actions=1, skip_rejected=args.skip_rejected)
    redactor = Redactor(keep=args.keep_secrets)
    ids: list[str] = []
    seen: Counter[str] = Counter()

    def keep(episode: Episode, _: list[Row]) -> None:
        lines = []
        for chat in chats_to_train_on(decoded(episode), targets, drop_rejected=args.drop_rejected):
            lines.append(WRITERS[args.format](chat, targets))
            replies = sum(each["role"] == "assistant" for each in chat.messages)
            seen.update(
                untrained=sum(not targets.admits(turn) for turn in chat.turns),
                repeated=replies - len(chat.turns) if episode.turns[-1].start else 0,
                beside_calls=sum(bool(each["content"] and each.get("tool_calls")) for each in chat.messages),
                uneven=args.format == "messages" and has_uneven_messages(lines[-1]),
            )
        ids.append(episode.id)
        spill.write(msgspec.json.encode(lines) + b"\n")

    plan = make_plan(read_outcomes(source, targets, redactor, keep), source, args, targets, redactor)
    spill.seek(0)
    chats = dict.fromkeys(plan.sizes, 0)
    with ExitStack() as stack:
        files = {split: stack.enter_context((draft / _FILES[split]).open("wb")) for split in chats}
        for split, line in _lines(spill, ids, plan, labelled=args.format != "openai"):
            if seen["uneven"] and not chats[split]:
                line = with_uneven_messages(line)
            files[split].write(msgspec.json.encode(line) + b"\n")
            chats[split] += 1
    if args.format == "sharegpt":
        info = {f"cope_{split}": sharegpt_info(_FILES[split]) for split in chats}
        (draft / _INFO).write_bytes(msgspec.json.format(msgspec.json.encode(info)) + b"\n")

    warnings = source.warnings() + source.schema_warnings() + plan.warnings
    warnings += _limits_of(args.format, chats[TRAIN], seen) + redactor.warnings() + plan.cautions
    return Exported(
        args.format,
        chats,
        path=as_path(args.out),
        splits=plan.mixes,
        draw=plan.draw,
        secrets=redactor.sorts.total(),
        warnings=warnings,
    )


def _lines(
    spill: IO[bytes], ids: list[str], plan: OutputPlan, *, labelled: bool
) -> Iterator[tuple[str, Line]]:
    """Each chat with its split, as often as it was drawn."""
    for text, planned in zip(spill, in_order_read(plan.kept, ids).iter_rows(named=True), strict=True):
        if (split := planned["split"]) is None:
            continue
        labels: Line = {}
        if labelled:
            labels = {"success": True} | {name: planned[name] for name in ("env", "task_id", "kind")}
            labels["weight"] = 1.0 if plan.sizes[split].resampled else planned["weight"]
        yield from [(split, line | labels) for line in msgspec.json.decode(text)] * planned["copies"]


def _limits_of(format: ChatFormat, chats: int, seen: Counter[str]) -> list[str]:
    warnings = []
    untrained, repeated, beside_calls = seen["untrained"], seen["repeated"], seen["beside_calls"]
    if format == "openai" and chats < _FEWEST_FOR_OPENAI:
        warnings.append(f"OpenAI fine-tunes on {_FEWEST_FOR_OPENAI} chats or more, and train has {chats}.")
    if format != "openai" and untrained:
        warnings.append(
            f"The chats hold {plural(untrained, 'rejected or empty turn')}, which the {format} format "
            "cannot keep out of the loss. --drop-rejected cuts them out."
        )
    if format != "openai" and repeated:
        warnings.append(
            f"The chats repeat {plural(repeated, 'earlier turn')} as history, which the {format} format "
            "cannot keep out of the loss. The openai format can, and so does `cope fit`."
        )
    if format == "sharegpt" and beside_calls:
        warnings.append(
            f"Left out the text beside the calls of {plural(beside_calls, 'turn')}, "
            "since a function_call is JSON alone."
        )
    return warnings
