# mypy: disable-error-code="import-not-found"
"""The extension for A1111 and Forge: an `sd_unet` option, a script that marks the passes, and a tab."""

from typing import Any

from modules import script_callbacks, scripts, sd_unet, shared

from impasto.hosts.adapter import Adapter
from impasto.hosts.webui_tab import make_tab

LABEL = "Impasto"


def register() -> None:
    script_callbacks.on_list_unets(lambda options: options.append(_Option()))
    script_callbacks.on_ui_tabs(lambda: [(make_tab(), LABEL, "impasto")])


def _say(text: str) -> None:
    print(f"Impasto: {text}", flush=True)


def _make_adapter() -> Adapter:
    return Adapter("auto", _say, _say)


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
        if hasattr(shared.sd_model, "forge_objects"):
            from impasto.hosts.forge import ForgeHook

            self.forge = ForgeHook(_make_adapter)
        else:
            from impasto.hosts.a1111 import A1111StandIn

            self.a1111 = A1111StandIn(_make_adapter())

    def forward(self, *arguments: Any, **options: Any) -> Any:
        assert self.a1111
        return self.a1111.forward(*arguments, **options)

    def deactivate(self) -> None:
        if self.forge:
            self.forge.release()
        if self.a1111:
            self.a1111.adapter.release()


class PassMarker(scripts.Script):  # type: ignore[misc]
    def title(self) -> str:
        return LABEL

    def show(self, is_img2img: bool) -> Any:
        return scripts.AlwaysVisible

    def process_batch(self, p: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(unet := sd_unet.current_unet, _Unet) and unet.a1111:
            unet.a1111.start_pass()

    before_hr = process_batch

    def process_before_every_sampling(self, p: Any, *arguments: Any, **options: Any) -> None:
        if isinstance(unet := sd_unet.current_unet, _Unet) and unet.forge:
            unet.forge.start_pass(p.sd_model.forge_objects)
