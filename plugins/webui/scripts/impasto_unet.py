"""Impasto for A1111 and Forge. The code is in the impasto package, so that the two are always of one version."""

from impasto.hosts.webui import PassMarker, register

__all__ = ["PassMarker"]  # the host runs every Script that it finds here

register()
