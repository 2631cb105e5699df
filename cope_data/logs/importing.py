"""`cope import`: logs into a store."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from cope_data._util.arguments import takes
from cope_data._util.errors import plural
from cope_data._util.files import StrPath, as_path, locked
from cope_data._util.progress import log, track
from cope_data._util.results import Result
from cope_data.episode import Episode
from cope_data.logs.sources import ReadArguments, Source
from cope_data.store import Store


@dataclass(frozen=True, repr=False)
class Imported(Result):
    """What one import added to a store."""

    store: Store
    episodes: int
    successes: int

    def summary(self) -> str:
        return (
            f"Added {plural(self.episodes, 'episode')} ({self.successes:,} successful) to {self.store.path}."
        )


@dataclass(frozen=True)
class ImportArguments(ReadArguments):
    out: StrPath
    """The store's folder, new or not."""


@takes(ImportArguments)
def import_logs(args: ImportArguments) -> Imported:
    """Add to a store the logs' episodes that it lacks: all of them, or on any error none."""
    source = Source(args.sources, args)
    outcomes: Counter[bool | None] = Counter()

    def counted(episodes: Iterator[Episode]) -> Iterator[Episode]:
        for episode in track(episodes, "Importing episodes"):
            outcomes[episode.success] += 1
            yield episode

    with locked(as_path(args.out)):
        store = Store.for_writing(args.out)
        held_some = bool(store.files())
        with source.scan(new_to=store) as episodes:
            added = store.add(counted(episodes), {"imported": source.names} | args.recorded())
    if held_some and (held := source.report.duplicates.total()):
        source.report.duplicates.clear()
        log.warning(f"Left out {plural(held, 'episode')} of {source} that {store.path} already holds.")
        if args.tools:
            log.warning("Those keep the schemas that they had. To add these, pass --tools to `cope build`.")
    for warning in source.warnings() + source.schema_warnings():
        log.warning(warning)
    return Imported(store, added, outcomes[True])
