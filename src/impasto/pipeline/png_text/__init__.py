"""The `parameters` text of a picture: its syntax and fields, where it is kept, and restoring settings from it."""
