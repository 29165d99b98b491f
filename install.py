"""Turns a clone in ComfyUI's custom_nodes folder into the node. ComfyUI's manager runs this after cloning or updating.

The node's __init__.py is written here, and not kept in the repository, because with it a clone called impasto would
hide the package from any program beside the clone.
"""

import os
import runpy
import sys
from pathlib import Path

CLONE = Path(__file__).absolute().parent

if __name__ == "__main__":
    if CLONE.parent.name != "custom_nodes" and "COMFYUI_PATH" not in os.environ:  # the manager sets that
        sys.exit(f"{CLONE} is not in ComfyUI's custom_nodes. For any host, run plugins/install.py with its folder.")
    runpy.run_path(str(CLONE / "plugins" / "install.py"))["install_plugin"]("comfyui", CLONE, sys.executable)
    print("Installed Impasto's nodes. Restart ComfyUI.")
