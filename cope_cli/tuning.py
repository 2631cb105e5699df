"""Settings that hold for a whole process, which the libraries therefore leave alone."""

import atexit
import gc
import os

from cope_data._util.processes import tune_allocation


def tune_for_logs() -> None:
    tune_allocation()
    atexit.register(gc.freeze)  # or the last search for cycles takes longer than a small build
    # Arrow's own allocator keeps returning pages that it then asks for again.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
