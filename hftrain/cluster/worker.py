"""`python -m hftrain`, but it leaves its exit code in a file, because `accelerate launch` hides it."""

import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    record = Path(sys.argv.pop(1)) / f"rank-{os.environ.get('RANK', '0')}.exit"
    os.environ.pop("PYTHONSAFEPATH", None)  # It has done its work, and would break the scripts that hooks run.
    try:
        runpy.run_module("hftrain", run_name="__main__")
    except SystemExit as stop:
        record.write_text(str(stop.code if isinstance(stop.code, int) else int(stop.code is not None)))
        raise


if __name__ == "__main__":
    main()
