"""The commands. The packages export lazily, so each command imports only what it uses."""

from importlib import import_module

from cyclopts import App

from cope_cli.commands.app import app

_QUICKEST_TO_IMPORT_FIRST = ("logs", "dataset", "analysis", "training", "envs", "serve")


def load_commands(until: str | None = None) -> App:
    """The app with every command, or with enough of them to run one."""
    for module in _QUICKEST_TO_IMPORT_FIRST:
        import_module(f"{__name__}.{module}")
        if until in list(app) and until not in app.help_flags:  # as in `cope --help build`
            break
    return app
