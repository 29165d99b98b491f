"""Building engines for models and profiles."""
