"""Private: prompts to CLIP token ids and weights."""
