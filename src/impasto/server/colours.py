"""A1111's colour correction, which gives img2img's result the colours of the picture that it started from."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from impasto.pipeline.images.source import Source

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True)
class ColourCorrection:
    original: Image.Image
    mask: Image.Image | None  # outside it, pixels are the original's already
    corner: tuple[int, int] = (0, 0)  # of the mask in the result

    @staticmethod
    def of(source: Source) -> "ColourCorrection":
        if source.region:
            return ColourCorrection(source.picture, source.region.mask, source.region.box[:2])
        return ColourCorrection(source.picture, source.mask and source.mask.crop((0, 0, *source.output_size)))

    def apply(self, result: Image.Image) -> Image.Image:
        (left, top), (width, height) = self.corner, (self.mask or result).size
        part, whole = result.crop((left, top, left + width, top + height)), result.copy()
        corrected = self._matched(part.convert("RGB"))
        if part.mode == "RGBA":
            corrected.putalpha(part.getchannel("A"))
        whole.paste(corrected, self.corner, self.mask)
        return whole

    def _matched(self, result: Image.Image) -> Image.Image:
        """Match the histograms in Lab, and then give each pixel its own luminosity back."""
        pairs = zip(result.convert("LAB").split(), self.original.convert("LAB").split(), strict=True)
        matched = Image.merge("LAB", [own.point(_matching(own, wanted)) for own, wanted in pairs]).convert("RGB")
        pixels = _with_luminosity(np.asarray(matched, np.float32), np.asarray(result, np.float32) @ _LUMA)
        return Image.fromarray(np.rint(pixels).astype(np.uint8))


def _matching(band: Image.Image, wanted: Image.Image) -> list[int]:
    """For each level, the level of the same rank in the wanted band."""
    own, other = (np.array(each.histogram()) / (each.width * each.height) for each in (band, wanted))
    levels = np.flatnonzero(other)
    return [round(level) for level in np.interp(np.cumsum(own), np.cumsum(other)[levels], levels)]


def _with_luminosity(pixels: NDArray[np.float32], luminosity: NDArray[np.float32]) -> NDArray[np.float32]:
    """A colour that would leave the range is drawn toward grey, which keeps its luminosity."""
    grey, chroma = luminosity[..., None], pixels - (pixels @ _LUMA)[..., None]
    room = np.where(chroma > 0, 255 - grey, grey) / np.maximum(np.abs(chroma), 1e-3)
    return np.asarray(np.clip(grey + chroma * np.minimum(1, room.min(-1, keepdims=True)), 0, 255), np.float32)
