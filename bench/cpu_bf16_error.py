"""The error of --precision bf16 on the CPU, beside torch's own bfloat16. docs/performance-cpu.md gives the results.

Both are measured against torch in float32, as the relative L2 error of one call.
"""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from cpu_files import CACHE, CUT_KLEIN, checkpoint
from cpu_int8_error import BACKEND, TEXT
from support import trained
from support.downloads import downloaded
from support.running import relative_error, run_graph
from support.text_encoders import encoded
from support.transformers import TransformerCall, klein_from_file

from impasto.checkpoints.loading import open_checkpoint, open_vae
from impasto.families.common.folders import folder_tensors
from impasto.families.common.json_config import JsonConfig
from impasto.families.common.qwen import QwenEncoder, checked_qwen, qwen_config, qwen_names
from impasto.families.common.tokens import read_vocabulary
from impasto.models.vae import vae_decoder
from impasto.text.vocabulary import QWEN_VOCABULARY

# Each case yields Impasto's result, and then torch's in these types.
TYPES = torch.float32, torch.bfloat16


def klein() -> Iterator[Any]:
    model = open_checkpoint(path := checkpoint(CACHE, CUT_KLEIN), need_vae=False, need_text=False)
    call = TransformerCall("flux2", model.architecture, 16, 16, 24)
    yield call.by_impasto(BACKEND, model.tensors["unet"], "bf16")
    yield from (call.by_diffusers(klein_from_file(path).to(dtype)) for dtype in TYPES)


def smollm2() -> Iterator[Any]:
    """The first token is left out, since its huge activations would hide the others' errors."""
    folder, state = downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), 29
    encoder = QwenEncoder(qwen_config(JsonConfig(folder / "config.json")), (state,))
    tensors = checked_qwen(encoder.config, qwen_names(folder_tensors(folder)), (state,)).tensors
    prompt = encoder.tokenize(TEXT, read_vocabulary(folder, QWEN_VOCABULARY), thinking=True)
    yield encoded(BACKEND, encoder, tensors, prompt, "bf16").hidden[1:]
    ids = torch.tensor([prompt.pieces[encoder.vocabulary][0].ids])
    for dtype in TYPES:
        model = transformers.AutoModel.from_pretrained(folder, dtype=dtype)
        yield model(ids, output_hidden_states=True).hidden_states[state][0, 1:].float()


def decoder() -> Iterator[Any]:
    network, vae = open_vae(trained.hub_folder("sdxl")), trained.hub_vae("sdxl")
    latent = trained.encoded(vae, trained.photograph(128))
    graph, given = vae_decoder(network.config, 1, *latent.shape[2:]), latent.permute(0, 2, 3, 1).numpy()
    yield from run_graph(BACKEND, graph, network.tensors, {"latent": given}, "bf16").values()
    yield from (vae.to(dtype).decode(latent.to(dtype)).sample.permute(0, 2, 3, 1).float() for dtype in TYPES)


@torch.no_grad()
def main() -> None:
    print(BACKEND.description, "\n\n| Network | Impasto | torch in bfloat16 |\n|---|---|---|")
    cases = {"klein 4B, cut, seeded": klein, "SmolLM2 135M": smollm2, "SDXL's VAE decoder": decoder}
    for name, case in cases.items():
        ours, want, theirs = case()
        print(f"| {name} | {relative_error(ours, want):.1e} | {relative_error(theirs, want):.1e} |", flush=True)


if __name__ == "__main__":
    main()
