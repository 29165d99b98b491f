"""A checkpoint's networks in a fixed order."""


def encoders_of(checkpoint):
    return tuple(tensors for role, tensors in checkpoint.tensors.items() if role.startswith("text encoder"))


def networks_of(checkpoint):
    return (checkpoint.tensors["unet"], checkpoint.tensors["vae"], *encoders_of(checkpoint))
