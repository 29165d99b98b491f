"""Private. Reading users' model files. Nothing in a file is ever executed."""
