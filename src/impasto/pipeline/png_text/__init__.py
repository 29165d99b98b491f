"""The `parameters` text in a PNG: its syntax, writing it, and restoring settings from it."""
