"""The command line. Private. Each command imports what it needs when it runs, so that `--help` starts quickly."""
