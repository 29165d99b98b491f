"""What configs, names, markers and metadata say of how a model was trained, and the VAE beside it."""

import json
import shutil

import pytest
from support.checkpoints import ldm_vae, tiny_file, tiny_folder, write_layout, write_tensors
from support.oracles import seeded_network

from impasto.checkpoints.convert import convert
from impasto.checkpoints.loading import open_checkpoint
from impasto.checkpoints.model_folder import ModelFolder
from impasto.checkpoints.sidecars import model_stamp
from impasto.errors import ModelError
from impasto.families.sd.name_clues import named_prediction, published_name, with_named_distillation
from impasto.families.training import Training
from impasto.sampling.levels import BetaLevels
from impasto.sampling.schedules import schedule
from impasto.tensors.files.safetensors import SafetensorsFile

SGM = """model:
  target: sgm.models.diffusion.DiffusionEngine
  params:
    scale_factor: 0.13025
    denoiser_config:
      params:
        weighting_config:
          target: sgm.modules.diffusionmodules.denoiser_weighting.EpsWeighting
        scaling_config:
          # target: sgm.modules.diffusionmodules.denoiser_scaling.EpsScaling
          target: sgm.modules.diffusionmodules.denoiser_scaling.{}
"""
SILENT = "model:\n  params:\n    linear_start: 0.00085\n    scale_factor: 0.18215\n"
EPSILON, V = ({"modelspec.prediction_type": name} for name in ("epsilon", "v"))


@pytest.fixture
def model(tmp_path):
    """Writes a tiny SDXL's header under a name, and a config beside it."""

    def model(stem="noob", config=None, metadata=None, markers=(), suffix=".yaml"):
        tensors = SafetensorsFile(tiny_file("sdxl")).tensors
        layout = {key: (tensor.stored, tensor.shape) for key, tensor in tensors.items()}
        layout |= dict.fromkeys(markers, ("F32", (0,)))
        (path := tmp_path / f"{stem}.safetensors").parent.mkdir(parents=True, exist_ok=True)
        if config is not None:
            path.with_suffix(suffix).write_text(config)
        return write_layout(path, layout, metadata=metadata)

    return model


@pytest.mark.parametrize(
    ("clues", "prediction"),
    [
        ({"config": SGM.format("VScaling")}, "v"),
        ({"config": SGM.format("VScaling"), "metadata": EPSILON, "suffix": ".yml"}, "v"),
        ({"config": SGM.format("EpsScaling"), "metadata": V, "markers": ["v_pred", "ztsnr"]}, "eps"),
        ({"config": "model: {params: {parameterization: 'V'}}"}, "v"),
        ({"config": "model:\n\tparams:\n\t\tparameterization: x0\n"}, "x0"),
        ({"config": "notes: |\n  parameterization: v\n"}, "eps"),
        ({"config": "trigger words: [cat]", "metadata": V}, "v"),
        ({"config": "", "metadata": V}, "v"),
        ({"config": SILENT, "metadata": V}, "eps"),
        ({"config": SILENT, "markers": ["v_pred"]}, "v"),
        ({"metadata": EPSILON, "markers": ["v_pred"]}, "v"),
        ({"metadata": EPSILON, "stem": "NoobAI-XL-Vpred-v1.0"}, "v"),
        ({"metadata": EPSILON, "stem": "sdxl_lightning_1step_x0"}, "x0"),
        ({"stem": "NoobAI-RectifiedFlow", "markers": ["v_pred", "ztsnr"]}, "flow"),
        ({"metadata": {"ss_v_parameterization": "True"}}, "v"),
        ({"metadata": {"modelspec.prediction_type": "sample"}}, "x0"),
    ],
)
def test_what_a_person_wrote_ranks_above_what_a_tool_left(model, clues, prediction):
    training = open_checkpoint(model(**clues)).training
    assert (training.prediction, training.zero_terminal_snr, training.latent_scale) == (prediction, False, 0.13025)


@pytest.mark.parametrize(
    ("clues", "message"),
    [
        ({"config": SGM.format("VScalingWithEDMcNoise")}, "noob.yaml.*VScalingWithEDMcNoise.*--prediction"),
        ({"config": "parameterization: velocity"}, "noob.yaml.*'velocity'.*--prediction"),
        ({"config": "parameterization: [v]"}, "noob.yaml.*--prediction"),
        ({"metadata": {"modelspec.prediction_type": "edm"}}, "noob.safetensors.*'edm'.*--prediction"),
        ({"config": "model:\n  params: {parameterization: v\n"}, "noob.yaml.*line 3"),
        ({"config": "<!DOCTYPE html>"}, "noob.yaml.*not a config"),
        ({"config": "[" * 5000}, "noob.yaml.*not a config"),
        ({"config": "#" * 70_000}, "noob.yaml.*65,536 bytes"),
    ],
)
def test_a_clue_that_cannot_be_read_is_an_error_unless_the_prediction_is_given(model, clues, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(path := model(**clues))
    assert open_checkpoint(path, prediction="v").training.prediction == "v"


def test_a_config_gives_the_noise_schedule(model):
    training = open_checkpoint(model(config="model: {params: {linear_start: 1e-4, linear_end: 0.02}}")).training
    assert (training.beta_start, training.beta_end) == (1e-4, 0.02)


@pytest.mark.parametrize(
    ("name", "prediction", "distillation", "steps"),
    [
        ("sdxl_lightning_8step", None, "lightning", 8),
        ("sdxl_lightning_1step_x0", "x0", "lightning", 1),
        ("realvisxlV50_v50LightningBakedvae", None, "lightning", None),
        ("juggernautXL_juggernautXHyper", None, "hyper", None),
        ("realisticVisionV60B1_v51HyperVAE", None, "hyper", None),
        ("Hyper-SDXL-1step-Unet-Comfyui.fp16", None, "hyper", 1),
        ("lustifySDXLNSFW_v40DMD2", None, "dmd2", None),
        ("SDXL-Flash_Mini", None, "flash", None),
        ("mix_4-steps", None, "few-step", 4),
        ("noobaiXLNAIXL_vPred10Version", "v", None, None),
        ("noobaiXLNAIXL_epsilonPred11Version", "eps", None, None),
        ("ChenkinNoob-XL-RF-v0.3", "flow", None, None),
        ("noobaiRectifiedFlow_v02", "flow", None, None),
        *(
            (name, None, None, None)
            for name in (
                *("hyperRealism_30", "HyperFusion", "flashPhoto", "dreamflow_v2", "mix_nonLightning", "deepspace"),
                *("a x0.5 + b x0.5", "model-v2-step00001000", "mine_12000steps", "epoch_3_step_500", "eps_vpred_mix"),
            )
        ),
    ],
)
def test_names_as_download_sites_give_them(name, prediction, distillation, steps):
    training, _ = with_named_distillation(Training(), name, sd1=False)
    assert (named_prediction(name), training.distillation, training.distilled_steps) == (
        (prediction, distillation, steps)
    )


@pytest.mark.parametrize(
    ("stem", "cfg_scale", "sampler", "timesteps"),
    [
        ("sdxl_lightning_4step", 1, "euler", [999, 749, 499, 249]),
        ("sdxl_lightning_2step", 1, "euler", [999, 499]),
        ("dmd2_sdxl_4step", 1, "lcm", [999, 749, 499, 249]),
        ("dmd2_sdxl_1step", 1, "lcm", [399]),
        ("Hyper-SDXL-1step-Unet", 1, "lcm", [800]),
    ],
)
def test_few_step_models_get_their_makers_settings(model, stem, cfg_scale, sampler, timesteps):
    checkpoint = open_checkpoint(model(stem))
    usual = checkpoint.architecture.defaults(checkpoint.training)
    levels = checkpoint.architecture.noise_levels(checkpoint.training, (1024, 1024), usual.steps)
    sigmas = schedule(usual.scheduler, levels, usual.steps)[:-1]
    assert (usual.cfg_scale, usual.sampler) == (cfg_scale, sampler)
    assert sigmas == pytest.approx([BetaLevels().sigma(t) for t in timesteps])
    assert [levels.timestep(sigma) for sigma in sigmas] == pytest.approx(timesteps)


def test_a_folder_is_known_by_its_scheduler_and_by_its_name_on_the_hub(tmp_path):
    folder = shutil.copytree(tiny_folder("sdxl"), tmp_path / "models--a--dreamshaper-xl-lightning/snapshots/0f1e")
    assert published_name(folder) == "dreamshaper-xl-lightning"
    assert open_checkpoint(folder).training.distillation == "lightning"
    for config, want in (
        ({"prediction_type": "sample"}, ("x0", Training.shift)),
        ({"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 2.5}, ("flow", 2.5)),
    ):
        (folder / "scheduler" / "scheduler_config.json").write_text(json.dumps(config))
        training = open_checkpoint(folder).training
        assert (training.prediction, training.shift) == want


@pytest.mark.parametrize("stem", ["sdxl_lightning_1step_x0", "NoobAI-RectifiedFlow"])
def test_converting_keeps_what_only_the_name_said(tmp_path, stem):
    source = open_checkpoint(shutil.copy(tiny_file("sdxl"), tmp_path / f"{stem}.safetensors"))
    convert(source, tmp_path / "plain.safetensors")
    assert open_checkpoint(tmp_path / "plain.safetensors").training == source.training


@pytest.mark.parametrize("place", ["Stable-diffusion/anime.v2.vae.pt", "VAE/anime.v2.safetensors"])
def test_the_vae_with_the_models_name_is_used(model, tmp_path, place):
    def source(**options):
        return next(iter(open_checkpoint(path, **options).tensors["vae"].values())).file.path

    path = model("Stable-diffusion/anime.v2")
    (tmp_path / "VAE").mkdir()
    (tmp_path / "VAE" / "anime.v2-other.safetensors").touch()
    before = model_stamp(path)
    assert source() == path
    beside = write_tensors(tmp_path / place, ldm_vae(seeded_network("sd15", "vae", seed=1)))
    assert (source(), source(vae="None"), source(vae=tiny_file("sd15"))) == (beside, path, tiny_file("sd15"))
    assert model_stamp(path) != before
    folder = ModelFolder.open(tmp_path)
    assert [entry.path for entry in folder.entries("checkpoint")] == [path]
    assert beside in [entry.path for entry in folder.entries("VAE")]
