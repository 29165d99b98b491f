"""Fills a part of a picture with the colours around it."""

import math

from PIL import Image, ImageOps

from impasto.pipeline.images.mask import HALF


def filled(picture: Image.Image, mask: Image.Image) -> Image.Image:
    """Fill the fully masked area with the colours around it, so that nothing of it shows through."""
    hole = mask.point(lambda level: 255 * (level > HALF + HALF // 2))
    if picture.mode == "RGBA":  # the colours are weighted by their opacity, so that unseen ones do not spread
        *colours, alpha = picture.convert("RGBa").split()
        colours, alpha = [*filled(Image.merge("RGB", colours), mask).split()], filled(alpha.convert("RGB"), mask)
        return Image.composite(Image.merge("RGBa", (*colours, alpha.getchannel(0))).convert("RGBA"), picture, hole)
    known = picture.convert("RGBA")
    known.putalpha(ImageOps.invert(hole))
    known, fill = known.convert("RGBa"), Image.new("RGBA", (1, 1), "grey")
    for level in reversed(range(1, math.ceil(math.log2(max(picture.size))) + 1)):  # from one pixel to half the size
        layer = known.reduce(1 << level).convert("RGBA")
        layer.putalpha(layer.getchannel("A").point(lambda alpha: min(255, 4 * alpha)))
        fill = Image.alpha_composite(fill.resize(layer.size, Image.Resampling.BILINEAR), layer)
    return Image.composite(fill.resize(picture.size, Image.Resampling.BILINEAR).convert("RGB"), picture, hole)


def without_alpha(picture: Image.Image) -> Image.Image:
    """The colours of an RGBA picture whose alpha is kept apart. What was unseen must not bleed into the edges."""
    unseen = picture.getchannel("A").point(lambda alpha: 255 * (alpha == 0))
    return filled(picture.convert("RGB"), unseen) if unseen.getbbox() else picture.convert("RGB")
