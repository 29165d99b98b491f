"""Runs `impasto` from this checkout, setting it up in .venv first if need be.

python tools/run.py generate "a red circle and a blue square on a white background"
"""

import sys

from environment import Environment

if __name__ == "__main__":
    environment = Environment(".venv")
    if not environment.is_current:
        environment.create()
        environment.install_impasto()
    sys.exit(environment.run(str(environment.programs / "impasto"), *sys.argv[1:]))
