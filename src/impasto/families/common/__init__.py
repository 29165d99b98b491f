"""What several families share: checks, configs, and the networks that they have in common."""
