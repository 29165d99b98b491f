# mypy: disable-error-code="import-not-found"
"""The extension for A1111 and Forge: an `sd_unet` option, hooks that mark the passes, and a tab."""

from typing import Any

from modules import script_callbacks, scripts, sd_unet, shared

from impasto.hosts.adapter import Adapter
from impasto.hosts.webui_tab import make_tab

LABEL = "Impasto"


def register() -> None:
    script_callbacks.on_list_unets(lambda options: options.append(_Option()))
    script_callbacks.on_ui_tabs(lambda: [(make_tab(), LABEL, "impasto")])
    script_callbacks.on_model_loaded(_on_model_loaded)
    script_callbacks.on_cfg_denoiser(_on_step)


def _is_forge(model: Any) -> bool:
    return hasattr(model, "forge_objects")


def _on_model_loaded(model: Any) -> None:
    """A1111 turns the option off to load a model of another design, such as SDXL's refiner, until the job ends."""
    if not _is_forge(model) and isinstance(sd_unet.get_unet_option(), _Option):
        sd_unet.apply_unet()
        sd_unet.current_unet.a1111.seat()  # frees the last checkpoint's memory


def _on_step(step: Any) -> None:
    if isinstance(unet := sd_unet.current_unet, _Unet):
        if unet.a1111:
            unet.a1111.seat().start_step(step)
        if unet.forge:
            unet.forge.start_step(step.x)


def _say(text: str) -> None:
    print(f"Impasto: {text}", flush=True)


def _make_adapter() -> Adapter:
    return Adapter("auto", _say, _say, lambda profile: f"in the {LABEL} tab, build the profile {profile.spec()}")


class _Option(sd_unet.SdUnetOption):  # type: ignore[misc]
    label = LABEL

    @property
    def model_name(self) -> str | None:
        """Whichever is loaded, so that "Automatic" chooses us: one option serves every checkpoint."""
        info = getattr(shared.sd_model, "sd_checkpoint_info", None)
        return info and info.model_name

    def create_unet(self) -> "_Unet":
        return _Unet()


class _Unet(sd_unet.SdUnet):  # type: ignore[misc]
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
        return self.a1111.seat().forward(*arguments, **options)

    def deactivate(self) -> None:
        if self.forge:
            self.forge.release()
        if self.a1111:
            self.a1111.release()


class PassMarker(scripts.Script):  # type: ignore[misc]
    """For Forge, which has to be given a pass's patcher before the first step."""

    def title(self) -> str:
        return LABEL

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def process_before_every_sampling(self, p: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(unet := sd_unet.current_unet, _Unet) and unet.forge:
            unet.forge.start_pass(p.sd_model.forge_objects)
