"""The commands that build and share datasets."""

from pathlib import Path

import cope_data
from cope_cli import flags, terminal
from cope_cli.commands.app import app
from cope_cli.flags import Flags, Switches, keywords
from cope_cli.tuning import tune_for_logs
from cope_data.dataset.settings import PushSettings
from cope_data.logs.settings import ReadSettings
from cope_data.settings import BuildSettings, ExportSettings


@app.command
def build(
    sources: flags.Sources,
    /,
    *,
    out: Path,
    reading: Flags[ReadSettings] = None,
    overwrite: bool = False,
    settings: Switches[BuildSettings] = None,
) -> None:
    """Build a weighted dataset of histories and next actions.

    Args:
        out: The dataset's folder.
        overwrite: Replace a dataset that is already there.
    """
    tune_for_logs()
    terminal.show_result(
        cope_data.build(sources, out, overwrite=overwrite, **keywords(reading), **keywords(settings))
    )


@app.command
def export(
    sources: flags.Sources,
    /,
    *,
    out: Path,
    reading: Flags[ReadSettings] = None,
    overwrite: bool = False,
    settings: Switches[ExportSettings] = None,
) -> None:
    """Export the successful chats for fine-tuning (SFT) with OpenAI, LLaMA-Factory or TRL.

    Args:
        out: The folder for train.jsonl and validation.jsonl.
        overwrite: Replace an export that is already there.
    """
    tune_for_logs()
    terminal.show_result(
        cope_data.export(sources, out, overwrite=overwrite, **keywords(reading), **keywords(settings))
    )


@app.command
def push(dataset: flags.Dataset, repo: str, /, *, settings: Flags[PushSettings] = None) -> None:
    """Upload a dataset to the Hugging Face Hub, privately unless told otherwise.

    Args:
        repo: OWNER/NAME, new or not. An earlier build there is replaced.
    """
    terminal.show_result(cope_data.push(dataset, repo, **keywords(settings)))
