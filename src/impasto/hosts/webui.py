# mypy: disable-error-code="import-not-found"
"""The extension for A1111 and the Forges: an `sd_unet` option, hooks that mark the passes, and a tab."""

import sys
from functools import cache
from typing import Any

from modules import script_callbacks, scripts, sd_unet, shared

from impasto.hosts.adapter import Adapter
from impasto.hosts.forge import ForgeHook
from impasto.hosts.forks import known_fork
from impasto.hosts.versions import first_missing, unknown_host

LABEL = "Impasto"
_NEEDED = {
    "modules.script_callbacks": "on_list_unets on_ui_tabs on_model_loaded on_cfg_denoiser",
    "modules.sd_unet": "apply_unet get_unet_option current_unet",
}
_NEEDED_IN_A1111 = {
    "modules.lowvram": "module_in_gpu",
    "modules.script_callbacks": "callback_map",
    "modules.sd_hijack_unet": "th",
    "modules.sd_unet": "SdUnet",
}
_UNKNOWN_FORK = "sampling code of Forge, Forge Neo or reForge"


def register() -> None:
    """In a host that is not known, this says so and registers nothing."""
    if missing := first_missing(_NEEDED) or _missing_for_kind():
        _say_unknown(missing)
        return
    from impasto.hosts.webui_tab import make_tab

    script_callbacks.on_list_unets(lambda options: options.append(_UNetOption()))
    script_callbacks.on_ui_tabs(lambda: [(make_tab(), LABEL, "impasto")])
    script_callbacks.on_model_loaded(_on_model_loaded)
    script_callbacks.on_cfg_denoiser(_on_step)


def _missing_for_kind() -> str | None:
    if known_fork():
        return None
    return _UNKNOWN_FORK if "modules_forge" in sys.modules else first_missing(_NEEDED_IN_A1111)


@cache  # so that it is said once
def _say_unknown(missing: str) -> None:
    _print(unknown_host("web UI", missing))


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


class _UNetOption:
    label = LABEL

    @property
    def model_name(self) -> str | None:
        """The loaded checkpoint's name, so that "Automatic" chooses Impasto: one option serves every checkpoint."""
        info = getattr(shared.sd_model, "sd_checkpoint_info", None)
        return info and info.model_name

    def create_unet(self) -> "_WebUiUNet":
        return _WebUiUNet()


class _WebUiUNet:
    """It has the methods of `sd_unet.SdUnet`, which Forge Neo has dropped."""

    def __init__(self) -> None:
        self.forge = self.a1111 = None
        if not _is_forge(shared.sd_model):
            from impasto.hosts.a1111 import A1111Hook

            self.a1111 = A1111Hook(_make_adapter)
        elif fork := known_fork():
            self.forge = ForgeHook(fork, _make_adapter)
        else:
            _say_unknown(_UNKNOWN_FORK)

    def activate(self) -> None:
        """Do nothing: the weights are packed at the first step."""

    def start_pass(self, objects: Any) -> None:
        if not self.forge:
            return
        try:
            self.forge.start_pass(objects)
        except (AttributeError, TypeError) as error:  # only a job shows what a version's patchers are like
            self.forge.release()
            self.forge = None
            _say_unknown(f"patchers of a known design ({error})")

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

    def before_process_batch(self, p: Any, *arguments: Any, **options: Any) -> None:
        """Go last among the scripts, since a Forge drops the patches for weights that a patcher's model lacks."""
        if (
            getattr(getattr(sd_unet, "current_unet", None), "forge", None)
            and p.scripts.alwayson_scripts[-1] is not self
        ):
            p.scripts.alwayson_scripts.sort(key=lambda script: script is self)
            p.scripts.callback_map.clear()  # the orders that it has worked out

    def process_before_every_sampling(self, p: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(unet := getattr(sd_unet, "current_unet", None), _WebUiUNet):
            unet.start_pass(getattr(p.sd_model, "forge_objects", None))
