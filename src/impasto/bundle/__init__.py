"""Private. Writes the bundles that the C library runs. docs/c-library.md gives their format."""
