"""Private. Stored tensors: their formats, the patches on them, and the files that hold them."""
