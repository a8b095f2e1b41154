"""The `halotile` command, which is the native program inside the package."""

import os
import sys
from pathlib import Path

PROGRAM = Path(__file__).with_name("bin") / "halotile"


def main() -> None:
    if not PROGRAM.exists():
        sys.exit(f"{PROGRAM} is not there; install halotile with pip, and HALOTILE_TRAINER left on")
    os.execv(PROGRAM, [str(PROGRAM), *sys.argv[1:]])


if __name__ == "__main__":
    main()
