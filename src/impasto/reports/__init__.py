"""Private. What `explain`, `memory`, `bench`, `inspect` and `doctor` report."""
