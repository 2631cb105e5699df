"""The command that imports logs."""

from pathlib import Path

import cope_data
from cope_cli import flags, terminal
from cope_cli.commands.app import app
from cope_cli.flags import Flags, keywords
from cope_cli.tuning import tune_for_logs
from cope_data.logs.settings import ReadSettings


@app.command(name="import")
def import_logs(logs: flags.Sources, /, *, out: Path, reading: Flags[ReadSettings] = None) -> None:
    """Add logs to a store. Each format is recognised by its content.

    Args:
        out: The store's folder, new or not.
    """
    tune_for_logs()
    terminal.show_result(cope_data.import_logs(logs, out, **keywords(reading)))
