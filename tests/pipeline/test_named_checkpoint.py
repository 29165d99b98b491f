"""Every network and a whole picture of any checkpoint, beside diffusers. For one of your own:

pytest -s tests/pipeline/test_named_checkpoint.py --checkpoint model.safetensors
"""

import diffusers
from support.checkpoints import tiny_file, tiny_folder
from support.comparisons import compare_clip, compare_decoder, compare_encoder, compare_unet
from support.internals import setup_of
from support.pipelines import LIMITS, difference, draw, expected, load, with_scheduler
from support.running import LIMITS as NETWORK_LIMITS
from support.users_checkpoint import oracle_for

from impasto.checkpoints.loading import DEMO_FOLDER, open_checkpoint


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    named = option("--checkpoint"), option("--checkpoint-config"), option("--checkpoint-device"), "auto"
    sources = {
        "demo": lambda: (DEMO_FOLDER, None, "cpu", "f32"),
        "file": lambda: (tiny_file("sd15"), tiny_folder("sd15"), "cpu", "f32"),
    }
    if named[0]:
        sources = {"named": lambda: named}
    metafunc.parametrize("source", sources.values(), ids=sources.keys())


def test_a_checkpoint_agrees_with_diffusers(source):
    model, config, device, precision = source()
    checkpoint = open_checkpoint(model)
    xl, training = checkpoint.architecture.family == "sdxl", checkpoint.training
    oracle = oracle_for(checkpoint.path, xl=xl, config=config)
    cases = {
        "UNet": compare_unet(oracle.unet, checkpoint, 16, 13, paired=True),
        "VAE decoder": compare_decoder(oracle.vae, checkpoint, 8, 7),
        "VAE encoder": compare_encoder(oracle.vae, checkpoint, 64, 56),
    }
    for index, module in enumerate([oracle.text_encoder, *([oracle.text_encoder_2] if xl else [])]):
        cases[f"text encoder {index + 1}"] = compare_clip(module, checkpoint, index, skip=1 + xl, normed=not xl)

    results = {}
    with load(model, device, precision=precision, threads=None) as pipe:
        setup = setup_of(pipe)
        for label, case in cases.items():
            precision = setup.safe_precision("vae") if label.startswith("VAE") else pipe.precision
            results[f"{label} in {precision}"] = case.error(setup.backend, precision), NETWORK_LIMITS[precision]
        euler = with_scheduler(
            oracle,
            diffusers.EulerDiscreteScheduler,
            timestep_spacing="trailing",
            use_karras_sigmas=False,
            prediction_type={"eps": "epsilon", "v": "v_prediction"}[training.prediction],
            rescale_betas_zero_snr=training.zero_terminal_snr,
        )
        side = min(training.native_size // 4, 256)
        settings = {"width": side, "height": side, "steps": 4, "negative_prompt": "blurry"}
        got = draw(pipe, rng="cpu", sampler="euler", scheduler="trailing", **settings)
        results["picture, in levels of 255"] = difference(got, expected(euler, **settings)), LIMITS[pipe.precision]
    for label, (error, limit) in results.items():
        print(f"{checkpoint.name}, {label}: {error:.2e} (limit {limit:g})")
    assert [label for label, (error, limit) in results.items() if not error < limit] == []
