"""Private, but for the names that `impasto` exports. From a request to pictures."""
