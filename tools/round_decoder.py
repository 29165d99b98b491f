"""Packs SDXL's trained VAE decoder into 36 MB, for testing on a machine that cannot reach the model hub.

    python tools/round_decoder.py sdxl-decoder.npz

There, IMPASTO_TEST_DECODER names the file. Weights are rounded to 7 bits with a scale for each output channel, which
keeps the activations that overflow float16. The encoder stays behind, so the test photograph's latent goes along.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

_LARGEST = 63


def main() -> None:
    from support.trained import encoded, hub_folder, hub_vae, photograph

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    output = parser.parse_args().output
    vae = hub_vae("sdxl")
    config = (hub_folder("sdxl") / "config.json").read_text(encoding="utf-8")
    arrays = {"config": np.array(config), "latent": encoded(vae, photograph(512)).numpy()}
    for key, tensor in vae.state_dict().items():
        if not key.startswith(("decoder.", "post_quant_conv.")):
            continue
        values = tensor.numpy()
        if values.ndim > 1:
            scales = np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True) / _LARGEST
            arrays[f"{key}.scales"], values = scales, np.rint(values / scales).astype(np.int8)
        arrays[key] = values
    with output.open("wb") as file:
        np.savez_compressed(file, **arrays)
    print(f"{output}: {output.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
