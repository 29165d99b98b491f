"""LoRA files, and the patches that they make on a checkpoint."""
