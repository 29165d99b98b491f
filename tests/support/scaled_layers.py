"""Scaled FP8, int8 and NVFP4 layers from small encoders, which work element by element and share nothing with ours."""

import json

import numpy as np
import torch

ROWS, COLUMNS = 140, 512
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def draws(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def fp8(dtype=E4M3, name="weight_scale", shape=(), size=1e-3):
    codes, scale = (draws(ROWS, COLUMNS) * 100).clamp(-448, 448).to(dtype), (draws(*shape).abs() + 1) * size
    return {"weight": codes, name: scale}, codes.double() * scale.double()


def int8(group=0, shape=(ROWS, 1), **fields):
    codes, scale = (draws(ROWS, COLUMNS) * 40).clamp(-127, 127).to(torch.int8), draws(*shape).abs() / 1000
    want = codes.double()
    if group:
        # Each pair of base-4 digits on the anti-diagonal flips the sign.
        places = np.arange(group)
        flips = sum(places[:, None] // 4**n % 4 + places // 4**n % 4 == 3 for n in range(6))
        want = (want.reshape(-1, group) @ torch.tensor((-1.0) ** flips / group**0.5)).reshape(ROWS, COLUMNS)
        fields = fields or {"convrot": True, "convrot_groupsize": group}
    parts = {"weight": codes, "weight_scale": scale, "comfy_quant": marker(format="int8_tensorwise", **fields)}
    return parts, want * scale.double()


def nvfp4(comfy, columns=COLUMNS):
    codes = np.random.default_rng(0).integers(16, size=(ROWS, columns), dtype=np.uint8)
    scales, second = (draws(ROWS, columns // 16).abs() * 90).to(E4M3), torch.tensor(3e-5)
    values = torch.tensor(np.take(E2M1, codes & 7) * np.where(codes & 8, -1, 1))
    want = values * scales.double().repeat_interleave(16, 1) * second.double()
    even, odd = torch.tensor(codes[:, ::2]), torch.tensor(codes[:, 1::2])
    if not comfy:
        return {"weight": odd << 4 | even, "weight_scale": scales, "weight_scale_2": second}, want
    across = -(-columns // 64)
    tiled = np.zeros(256 * across * 4, np.uint8)
    for (r, c), code in np.ndenumerate(scales.view(torch.uint8).numpy()):
        tiled[(r // 128 * across + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = code
    parts = {"weight": even << 4 | odd, "weight_scale": torch.tensor(tiled).view(E4M3).reshape(256, -1)}
    return parts | {"weight_scale_2": second, "comfy_quant": marker(format="nvfp4")}, want


def edited(layer, drop=(), **changes):
    return {key: tensor for key, tensor in layer[0].items() if key not in drop} | changes, layer[1]


def header(name, **fields):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": {name: fields}})}


FORMATS = {
    "old fp8": (edited(fp8(name="scale_weight", shape=(1,)), scale_input=torch.tensor(1.0)), None),
    "new fp8": (edited(fp8(), input_scale=torch.tensor(0.1)), header("a", format="float8_e4m3fn")),
    "e5m2": (edited(fp8(E5M2), comfy_quant=marker(format="float8_e5m2")), None),
    "fp8 as bytes": (
        edited(fp8(), weight=fp8()[0]["weight"].view(torch.uint8)),
        header("model.net.a", format="float8_e4m3fn"),
    ),
    "fp8 by row": (fp8(shape=(ROWS, 1)), None),
    "fp8 beyond float16": (fp8(size=1e3), None),
    "fp8 below float16": (fp8(size=1e-10), None),
    "spared layer": (fp8(torch.bfloat16, "scale_weight"), None),
    "int8": (edited(int8(shape=()), ["comfy_quant"]), None),
    "int8 by row": (int8(), None),
    "convrot": (int8(256), None),
    "convrot by default": (int8(256, convrot=True), None),
    "convrot 64": (int8(64, params={"convrot": True, "convrot_groupsize": 64}), None),
    "convrot 4": (edited(int8(4), ["comfy_quant"]), header("net.a", convrot=True, convrot_groupsize=4)),
    "comfy nvfp4": (nvfp4(True), None),
    "comfy nvfp4 with padded scales": (nvfp4(True, 528), {"quantization": "nvfp4"}),
    "modelopt nvfp4": (nvfp4(False), {"quantization": "nvfp4"}),
}
