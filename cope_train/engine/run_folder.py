"""The folder of a run of `fit` or `train`: its record, metrics, checkpoints and model, all kept in step."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace
from transformers import PreTrainedTokenizerBase

from cope_data._util.errors import InputError, describe_changes
from cope_data._util.files import (
    atomic_file,
    atomic_folder,
    contents,
    explaining_full_disk,
    locked,
    refuse_foreign,
    scratch_in,
)
from cope_data._util.fingerprint import model_fingerprint
from cope_data._util.progress import log
from cope_data._util.secrets import HIDDEN, without_secrets
from cope_data._util.versioned import read_versioned
from cope_data.analysis.run_logs import FORMAT_VERSION, METRICS
from cope_envs.evaluation.conditions import hidden_digests
from cope_train.engine.checkpoint import Line, RunProgress, load_checkpoint, save_checkpoint, writing_weights
from cope_train.engine.models import TINY, DivergedError
from cope_train.engine.ranks import Ranks
from cope_train.engine.saving import export_model
from cope_train.engine.trainer import Trainer

_SAME_RESULT = ("max_tokens", "gradient_checkpointing", "per_sample", "flex_attention", "check_memory")


class RunManifest(msgspec.Struct, kw_only=True):
    """Which run a folder holds."""

    format_version: int = FORMAT_VERSION
    settings: dict[str, Any]
    digests: dict[str, str] = {}
    """Of the settings that are hidden because they may be secrets, so that a change still shows."""
    model_fingerprint: str | None = None
    """Of the model that it started from, if that is a folder."""
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:16])
    """What trackers know the run by."""
    defaults: dict[str, Any] = {}
    """Defaults that have changed since the release that began the run, and that it keeps."""
    diverged: bool = False
    finished: bool = False


class RunFolder(ABC):
    """Every rank calls every method, and all must see the same files."""

    command: ClassVar[str]
    manifest_type: ClassVar[type[RunManifest]] = RunManifest
    version_1_defaults: ClassVar[dict[str, Any]]
    """What a run of format version 1 had by default, where that is no longer the default."""
    version_2_settings: ClassVar[dict[str, Any]]
    """The settings that format version 2 added, at the values that do what version 1 did."""
    free_to_change: tuple[str, ...] = ("save_every", *_SAME_RESULT)
    """The settings with which a run may resume although they have changed."""

    def __init__(self, path: Path, settings: Mapping[str, Any], ranks: Ranks) -> None:
        self.path, self.ranks = path, ranks
        self.manifest = self.manifest_type(
            settings=without_secrets(settings), digests=hidden_digests(settings)
        )
        self.progress = RunProgress()
        self._model = str(settings["model"])

    @classmethod
    def kept_defaults(cls, path: Path) -> dict[str, Any]:
        """What the run in `path`, if there is one, has in place of today's defaults."""
        earlier = cls._earlier_run(path)
        return earlier.defaults if earlier else {}

    @abstractmethod
    def finished(self) -> bool:
        """Whether it holds the whole run, with its model."""

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take a folder that is new or holds this very run, and keep other runs out of it meanwhile."""
        with ExitStack() as stack, explaining_full_disk(self.path):
            self.manifest, self.scratch = self.ranks.on_main(lambda: self._take(stack))
            try:
                yield
            except DivergedError as error:
                self.write_manifest(diverged=True)
                raise DivergedError(
                    f"Stopped in step {len(self.progress.lines) + 1}. {error} "
                    f"With a lower lr, rerunning resumes from {self.last_checkpoint() or 'step 1'}."
                ) from None
            except KeyboardInterrupt:
                log.info(f"Rerunning resumes from {self.last_checkpoint() or 'step 1'}.")
                raise

    def resume(self, trainer: Trainer) -> RunProgress:
        """Load the last checkpoint, if there is one, and remove whatever was written after it."""
        if last := self.last_checkpoint():
            self.progress = load_checkpoint(last, trainer.state(), self.ranks)
            log.info(f"Resuming after step {len(self.progress.lines):,}.")
        self.write_manifest(finished=False)
        self.ranks.on_main(self._roll_back)
        return self.progress

    def save(self, trainer: Trainer) -> None:
        """The earlier checkpoint goes only when this one is whole."""
        folder = self.checkpoint_at(len(self.progress.lines))
        if folder != self.ranks.on_main(self.last_checkpoint):
            with self._drafting(folder) as draft:
                save_checkpoint(draft, trainer.state(), self.progress, self.ranks)
            self.ranks.on_main(self._prune)

    def export(self, trainer: Trainer, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
        with self._drafting(folder) as draft:
            export_model(trainer.model, trainer.adapted, tokenizer, draft, self.ranks)
        self.write_manifest(finished=True)

    def write_line(self, line: Line) -> None:
        if self.ranks.is_main:
            with (self.path / METRICS).open("ab") as file:
                file.write(msgspec.json.encode(line) + b"\n")

    def write_manifest(self, **changes: bool) -> None:
        """It waits for no other rank."""
        self.manifest = replace(self.manifest, **changes)
        if self.ranks.is_main:
            with atomic_file(self._manifest_in(self.path)) as draft:
                draft.write_bytes(msgspec.json.format(msgspec.json.encode(self.manifest)) + b"\n")

    def checkpoint_at(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def last_checkpoint(self) -> Path | None:
        return max(step_folders(self.path / "checkpoints"), key=step_of, default=None)

    @classmethod
    def _manifest_in(cls, path: Path) -> Path:
        return path / f"cope-{cls.command}.json"

    @classmethod
    def _earlier_run(cls, path: Path) -> RunManifest | None:
        """A run that stopped with nothing worth keeping, as for a mistyped model, does not count."""
        if not (file := cls._manifest_in(path)).is_file():
            return None
        earlier = read_versioned(file, cls.manifest_type, FORMAT_VERSION)
        if earlier.format_version == 1:
            earlier.defaults = cls.version_1_defaults
            earlier.settings = without_secrets(earlier.settings) | cls.version_2_settings
        logs = (file.name, METRICS, "evaluations", "tensorboard", "wandb")
        others = (each for each in contents(path) if each.name not in logs)
        return earlier if any(each.is_file() or contents(each) for each in others) else None

    def _take(self, stack: ExitStack) -> tuple[RunManifest, Path]:
        stack.enter_context(locked(self.path))
        if not self._manifest_in(self.path).is_file():
            refuse_foreign(self.path, f"a run of `cope {self.command}`")
        self.manifest.model_fingerprint = None if self._model == TINY else model_fingerprint(self._model)
        if earlier := self._earlier_run(self.path):
            self._refuse_another_run(earlier)
            kept = {"id": earlier.id, "defaults": earlier.defaults, "finished": earlier.finished}
            self.manifest = replace(self.manifest, **kept)
        return self.manifest, stack.enter_context(scratch_in(self.path, "run"))

    def _refuse_another_run(self, earlier: RunManifest) -> None:
        free = (*self.free_to_change, "lr") if earlier.diverged else self.free_to_change
        before, now = (_flat(each.settings | each.digests, free) for each in (earlier, self.manifest))
        # What was hidden and has no digest cannot be compared: a credential, or any `_key` in version 1.
        before |= {key: now[key] for key in now if HIDDEN in str(before.get(key))}
        if before != now:
            raise InputError(
                f"{self.path} holds a run with other settings ({describe_changes(before, now)}). "
                "Choose another --out."
            )
        if len({earlier.model_fingerprint, self.manifest.model_fingerprint} - {None}) > 1:
            raise InputError(
                f"The model in {self._model} has changed since the run in {self.path} started from it. "
                "Restore it, or choose another --out."
            )

    def _prune(self, *outdated: Path) -> None:
        """Once a checkpoint has a successor, remove what is `outdated` with it, and then itself."""
        if earlier := sorted(step_folders(self.path / "checkpoints"), key=step_of)[:-1]:
            self._remove(*outdated, *earlier)

    def _roll_back(self) -> None:
        self._prune()
        with atomic_file(self.path / METRICS) as draft:
            draft.write_bytes(msgspec.json.Encoder().encode_lines(self.progress.lines))

    @contextmanager
    def _drafting(self, folder: Path) -> Iterator[Path]:
        """Yield a folder for all ranks to fill. If the block ends well, its files go into `folder`."""
        draft = self.scratch / "draft"

        def publish() -> None:
            with atomic_folder(folder) as new:
                draft.replace(new)

        with self.ranks.together(), writing_weights(self.path):
            draft.mkdir(exist_ok=True)
            yield draft
        self.ranks.on_main(publish)

    def _remove(self, *folders: Path) -> None:
        """Each is moved away first, so that a kill leaves no half of it."""
        for folder in filter(Path.exists, folders):
            with scratch_in(self.path, "removed") as trash:
                folder.rename(trash / folder.name)


def step_folders(parent: Path) -> list[Path]:
    return [path for path in contents(parent) if re.fullmatch(r"step-\d+", path.name)]


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def _flat(settings: Mapping[str, Any], free: Container[str], table: str = "") -> dict[str, Any]:
    """With dotted keys, and without the `free` ones or the places of data and servers, which may move."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if (table + key).split(".")[0] in free:
            continue
        if isinstance(value, Mapping):
            flat |= _flat(value, free, f"{table}{key}.")
        elif not key.endswith(("_dir", "_url")):
            flat[table + key] = value
    return flat
