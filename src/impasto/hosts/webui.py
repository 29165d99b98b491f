# mypy: disable-error-code="import-not-found"
"""The extension for A1111 and Forge: an `sd_unet` option, hooks that mark the passes, and a tab."""

from typing import Any

from modules import script_callbacks, scripts, sd_unet, shared

from impasto.hosts.adapter import Adapter
from impasto.hosts.webui_tab import make_tab

LABEL = "Impasto"


def register() -> None:
    script_callbacks.on_list_unets(lambda options: options.append(_UNetOption()))
    script_callbacks.on_ui_tabs(lambda: [(make_tab(), LABEL, "impasto")])
    script_callbacks.on_model_loaded(_on_model_loaded)
    script_callbacks.on_cfg_denoiser(_on_step)


def _is_forge(model: Any) -> bool:
    return hasattr(model, "forge_objects")


def _on_model_loaded(model: Any) -> None:
    """Turn the option back on.

    A1111 turns it off to load a model of another design, such as SDXL's refiner, until the job ends.
    """
    if not _is_forge(model) and isinstance(sd_unet.get_unet_option(), _UNetOption):
        sd_unet.apply_unet()
        sd_unet.current_unet.a1111.takeover()  # frees the last checkpoint's memory


def _on_step(step: Any) -> None:
    if isinstance(unet := sd_unet.current_unet, _WebUiUNet):
        if unet.a1111:
            unet.a1111.takeover().start_step(step)
        if unet.forge:
            unet.forge.start_step(step.x)


def _print(text: str) -> None:
    print(f"Impasto: {text}", flush=True)


def _make_adapter() -> Adapter:
    return Adapter("auto", _print, _print, lambda profile: f"in the {LABEL} tab, build the profile {profile.spec()}")


class _UNetOption(sd_unet.SdUnetOption):  # type: ignore[misc]
    label = LABEL

    @property
    def model_name(self) -> str | None:
        """The loaded checkpoint's name, so that "Automatic" chooses Impasto: one option serves every checkpoint."""
        info = getattr(shared.sd_model, "sd_checkpoint_info", None)
        return info and info.model_name

    def create_unet(self) -> "_WebUiUNet":
        return _WebUiUNet()


class _WebUiUNet(sd_unet.SdUnet):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.forge = self.a1111 = None
        if _is_forge(shared.sd_model):
            from impasto.hosts.forge import ForgeHook

            self.forge = ForgeHook(_make_adapter)
        else:
            from impasto.hosts.a1111 import A1111Hook

            self.a1111 = A1111Hook(_make_adapter)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        assert self.a1111
        return self.a1111.takeover().forward(*arguments, **options)

    def deactivate(self) -> None:
        if self.forge:
            self.forge.release()
        if self.a1111:
            self.a1111.release()


class PassMarker(scripts.Script):  # type: ignore[misc]
    """A script that marks the start of each pass, because Forge needs the pass's patcher before the first step."""

    def title(self) -> str:
        return LABEL

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def process_before_every_sampling(self, p: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(unet := sd_unet.current_unet, _WebUiUNet) and unet.forge:
            unet.forge.start_pass(p.sd_model.forge_objects)
