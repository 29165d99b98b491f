"""Readers and writers of tensor files. Nothing in a file is ever executed."""
