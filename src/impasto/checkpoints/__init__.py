"""Private. Opening what the user names: models, add-ons, LoRAs and embeddings."""
