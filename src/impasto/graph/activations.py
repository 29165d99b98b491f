"""The activations, in the one order of codes that every kernel language uses.

    silu        x * sigmoid(x)
    gelu        x * Phi(x), the exact form
    quick_gelu  x * sigmoid(1.702 x)
    gelu_tanh   x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2
    tanh        tanh(x)

Each kernel language has one function, `activate`, with a row for each. geglu exists only as a linear layer's epilogue.
It halves the channels: the first half times gelu of the second.
"""

from typing import Literal, get_args

Function = Literal["silu", "gelu", "quick_gelu", "gelu_tanh", "tanh"]
Activation = Literal["geglu", Function]

CODES: dict[Activation | None, int] = {name: code for code, name in enumerate((None, *get_args(Activation)))}
# The codes as OpenCL's and NVRTC's sources spell them.
CODE_NAMES = {(name or "no_activation").upper(): code for name, code in CODES.items()}
