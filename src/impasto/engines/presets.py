"""Named sets of profiles for the usual jobs."""

from impasto.engines.profile import Profile, Range
from impasto.errors import RequestError


def _static(width: int, height: int) -> Profile:
    return Profile("", Range.static(width), Range.static(height))


def _dynamic(smallest: int, best: int, largest: int) -> Profile:
    size = Range(smallest, best, largest)
    return Profile(f"{smallest}-{largest}", size, size, batch=Range(1, 1, 4))


_SDXL_LANDSCAPES = ((1152, 896), (1216, 832), (1344, 768), (1536, 640))

# A profile that is in two presets has one name, so it is built once.
PRESETS: dict[str, tuple[Profile, ...]] = {
    "512": (_static(512, 512),),
    "768": (_static(768, 768),),
    "1024": (_static(1024, 1024),),
    "256-512": (_dynamic(256, 512, 512),),
    "512-768": (_dynamic(512, 512, 768),),
    "768-1024": (_dynamic(768, 1024, 1024),),
    "hires": (_dynamic(512, 512, 768), _dynamic(512, 1024, 1024)),
    "sdxl": (_static(1024, 1024), *(_static(*sides) for wide in _SDXL_LANDSCAPES for sides in (wide, wide[::-1]))),
}


def preset(name: str) -> tuple[Profile, ...]:
    try:
        return PRESETS[name.strip().lower()]
    except KeyError:
        raise RequestError(f"Unknown preset {name!r}; the presets are {', '.join(PRESETS)}.") from None
