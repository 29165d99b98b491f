"""Impasto's nodes for ComfyUI. The code is in the impasto package, so that the two are always of one version."""

from impasto.hosts.comfyui_nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
