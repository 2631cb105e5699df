"""The commands that audit, compare, report and show."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import cope_data
import cope_train
from cope_cli import flags, terminal
from cope_cli.commands.app import app
from cope_cli.flags import Flags, Switches, keywords
from cope_cli.tuning import tune_for_logs
from cope_data._util.errors import InputError
from cope_data.analysis.settings import AuditSettings, CompareSettings, ShowSettings

_Shown = Annotated[
    list[str], Parameter(help="Logs, folders of logs or stores; or one dataset from cope build.")
]


@app.command
def audit(
    sources: flags.Sources, /, *, as_json: flags.Json = False, settings: Switches[AuditSettings] = None
) -> None:
    """Show what keeping only successes does to the mix of kinds, lengths and actions."""
    tune_for_logs()
    terminal.show_figures(cope_data.audit(sources, **keywords(settings)), as_json=as_json)


@app.command
def compare(
    first: str,
    second: str,
    /,
    *more: str,
    as_json: flags.Json = False,
    settings: Flags[CompareSettings] = None,
) -> None:
    """Show the difference in success between evaluations, by kind. Also their scores and costs.

    Args:
        first: The store or log of one evaluation.
        second: That of another, on the same tasks. Differences are the second less the first.
        more: Any others. Each is set against the first.
    """
    terminal.show_figures(cope_data.compare(first, second, *more, **keywords(settings)), as_json=as_json)


@app.command
def report(runs: list[Path], /, *, html: Path | None = None) -> None:
    """Draw runs of cope train side by side, by kind.

    Args:
        runs: Their folders. They may still be running.
        html: Write the curves to this page.
    """
    terminal.show_result(cope_data.report(runs, html))
    if html is None:
        terminal.say("For the curves, pass --html FILE.")


@app.command
def show(
    sources: _Shown,
    /,
    *,
    settings: Flags[ShowSettings] = None,
    model: str | None = None,
    split: str | None = None,
    row: int | None = None,
) -> None:
    """Print episodes with their actions marked, or a dataset's row with its target marked.

    Args:
        model: For a dataset: whose chat template and tokenizer to use. Without it, plain messages.
        split: For a dataset: train (the default) or validation.
        row: For a dataset: the row's number, from 0 (the default).
    """
    from cope_data.dataset.manifest import MANIFEST

    dataset = Path(sources[0]).expanduser()
    if len(sources) == 1 and (dataset / MANIFEST).is_file():
        if settings not in (None, ShowSettings()):
            raise InputError(
                f"{dataset} is a built dataset, which takes only --model, --split and --row. "
                "To filter episodes, show its logs or store."
            )
        terminal.show_preview(cope_train.show(dataset, model, split=split or "train", row=row or 0))
    elif (model, split, row) != (None, None, None):
        problem = "is not a dataset from cope build" if dataset.exists() else "does not exist"
        raise InputError(f"--model, --split and --row are for one dataset, but {dataset} {problem}.")
    else:
        terminal.show_transcripts(cope_data.show(sources, **keywords(settings)))
