"""How a network's raw output becomes a denoised latent."""

import math

from impasto.errors import RequestError


def scalings(prediction: str, sigma: float) -> tuple[float, float, float]:
    """(c_in, c_skip, c_out), such that denoised = c_skip * x + c_out * model(c_in * x).

    LCM needs no variant: on its schedule, its boundary condition moves these by less than 1e-5.
    """
    if prediction == "flow":  # the output is the velocity, noise minus picture
        return 1 / (1 + sigma), 1 / (1 + sigma), -sigma / (1 + sigma)
    c_in = 1 / math.hypot(sigma, 1)
    if prediction == "eps":
        return c_in, 1.0, -sigma
    if prediction == "v":
        return c_in, c_in * c_in, -sigma * c_in
    if prediction == "x0":
        return c_in, 0.0, 1.0
    raise RequestError(f"Unknown prediction {prediction!r}. Choose eps, v, x0 or flow.")
