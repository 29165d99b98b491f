"""How a network's raw output becomes a denoised latent."""

import math

from impasto.errors import RequestError


def scalings(prediction: str, sigma: float) -> tuple[float, float, float]:
    """(c_in, c_skip, c_out), such that denoised = c_skip * x + c_out * model(c_in * x).

    LCM needs no variant: on its schedule, its boundary condition moves these by less than 1e-5.
    """
    c_in = 1 / math.hypot(sigma, 1)
    if prediction == "eps":
        return c_in, 1.0, -sigma
    if prediction == "v":
        return c_in, c_in * c_in, -sigma * c_in
    raise RequestError(f"Unknown prediction {prediction!r}. Choose eps or v.")
