"""The entry point: runs a command, and turns a user's mistake into one message and exit status 2."""

import sys
from collections.abc import Sequence

from cope_cli.overview import OVERVIEW

_MISTAKE, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if words in ([], ["--help"], ["-h"], ["help"]):
        sys.stdout.write(OVERVIEW)
        return 0

    from cyclopts import CycloptsError

    from cope_cli import terminal
    from cope_cli.commands import load_commands
    from cope_data._util.errors import CopeError

    app = load_commands(until=words[0])
    try:
        command, bound, _ = app.parse_args(words, exit_on_error=False, print_error=False)
        with terminal.reporting():
            command(*bound.args, **bound.kwargs)
    except (CopeError, CycloptsError, OSError) as error:
        terminal.complain(error)
        return _MISTAKE
    except KeyboardInterrupt:
        terminal.complain("Interrupted.")
        return _INTERRUPTED
    return 0
