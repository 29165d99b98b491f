"""Private. All that differs between families of models, behind the interfaces in `base`."""
