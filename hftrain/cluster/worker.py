"""`python -m hftrain` for a job. Exit codes 2 and 75 go into a file, and the process exits 0.

`accelerate launch` would turn either into 1, and bury the run's own message under a traceback.
"""

import json
import os
import runpy
import sys
from pathlib import Path

from hftrain.errors import Interrupted, UserError

ARGUMENTS = "HFTRAIN_ARGUMENTS"
"""The variable that holds the overrides. They may hold credentials, and a failing launcher prints its command line."""


def main() -> None:
    record = Path(sys.argv.pop(1)) / f"rank-{os.environ.get('RANK', '0')}.exit"
    sys.argv += json.loads(os.environ.pop(ARGUMENTS))
    os.environ.pop("PYTHONSAFEPATH", None)  # Python has read it, and it would break the scripts that hooks run.
    try:
        runpy.run_module("hftrain", run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (UserError.exit_code, Interrupted.exit_code):
            raise
        record.write_text(str(stop.code))


if __name__ == "__main__":
    main()
