"""Jobs that encode and decode a photograph with the trained VAEs, beside diffusers in float32.

No trained UNet is at hand, so a tiny seeded one takes the schedule's last step, which hardly moves the latent.
Run with -s to see the errors.
"""

import diffusers
import numpy as np
import pytest
from support import trained
from support.checkpoints import tiny_file, tiny_pipeline
from support.downloads import NotDownloadedError
from support.internals import encoding_to
from support.oracles import seeded_pipeline
from support.pipelines import PROMPT, assert_same_picture, difference, expected, recast

import impasto

LAST_STEP = {"steps": 2, "cfg_scale": 1, "seed": 7}
FLOAT16_MAX = 65504


def downloaded(name):
    try:
        return trained.hub_folder(name)
    except NotDownloadedError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=trained.REPOSITORIES)
def name(request):
    downloaded(request.param)
    return request.param


def by_diffusers(oracle, vae, latent):
    """The oracle is given the encoder's mean, where it would draw a sample."""
    kind = getattr(diffusers, type(oracle).__name__.replace("Pipeline", "Img2ImgPipeline"))
    scaled = latent * vae.config.scaling_factor
    return expected(recast(oracle, kind, vae=vae), image=scaled, strength=0.5, **LAST_STEP)[0]


def by_impasto(pipe, picture):
    result = pipe.generate(PROMPT, image=picture, strength=0, rng="cpu", **LAST_STEP)
    assert not [note for note in result.notes if "overflows" in note or "takes over" in note]
    return np.asarray(result.images[0])


def round_trip(name, size):
    vae = trained.hub_vae(name)
    return by_diffusers(tiny_pipeline(name), vae, trained.encoded(vae, trained.photograph(size)))


def likeness(pixels, picture):
    return np.corrcoef(pixels.ravel(), np.ravel(picture))[0, 1]


def check_round_trip(name, device, size):
    want = round_trip(name, size)
    with impasto.Pipeline.load(tiny_file(name), vae=trained.REPOSITORIES[name], device=device, precision="f32") as pipe:
        got = by_impasto(pipe, trained.photograph(size))
    assert np.abs(got.astype(int) - want).max() <= 1
    assert_same_picture(got, want)
    return got


def test_a_photograph_comes_back_on_the_cpu(name):
    assert likeness(check_round_trip(name, "cpu", 64), trained.photograph(64)) > 0.8


def test_opencl_encodes_and_decodes_as_diffusers_does(name, opencl_device):
    """PoCL is slow, and at a size that it can take, diffusers' picture too is only a smear of the photograph."""
    check_round_trip(name, f"opencl:{opencl_device.index}", 32)


def decode(latent, vae, folder, **options):
    """The pipeline's device and precision, and its picture of a latent."""
    scaled = latent[0].permute(1, 2, 0).numpy() * vae.config.scaling_factor
    with impasto.Pipeline.load(tiny_file("sdxl"), vae=folder, **options) as pipe, encoding_to(scaled):
        return pipe.device, pipe.precision, by_impasto(pipe, trained.photograph(8 * len(scaled)))


def test_a_given_latent_is_decoded():
    """The next test's way in is private, so this one keeps it working where there is no card."""
    folder, vae = downloaded("sdxl"), trained.hub_vae("sdxl")
    latent = trained.encoded(vae, trained.photograph(32)).flip(-1)
    *_, got = decode(latent, vae, folder, device="cpu", precision="f32")
    assert_same_picture(got, by_diffusers(tiny_pipeline("sdxl"), vae, latent))


@pytest.mark.gpu
def test_sdxls_decoder_passes_float16s_range_and_is_right_with_default_flags(tmp_path):
    picture = trained.photograph(512)
    if rounded := trained.rounded_decoder():
        (vae, latent), folder = rounded, tmp_path
        vae.save_pretrained(folder)
    else:
        folder, vae = downloaded("sdxl"), trained.hub_vae("sdxl")
        latent = trained.encoded(vae, picture)
    peaks = []
    for block in vae.decoder.up_blocks:
        block.register_forward_hook(lambda module, given, result: peaks.append(float(result.abs().max())))
    want = by_diffusers(seeded_pipeline("sdxl").to("cuda"), vae.to("cuda"), latent.to("cuda"))
    assert max(peaks) > FLOAT16_MAX

    device, precision, got = decode(latent, vae, folder)
    print(f"Activations reach {max(peaks):,.0f}. The picture is {difference(got, want):.3f} of 255 from diffusers'.")
    assert (device, precision) == ("cuda:0", "f16")
    assert difference(got, want) < 1
    assert likeness(got, picture) > 0.97
