"""NumPy in float32, plain enough to trust. The other back ends are tested against it."""
