"""Private. Ops, the builder that networks are written against, the passes and the memory planner."""
