"""A tiny UNet in plain torch, with the layers, names and control inputs that ComfyUI, A1111 and Forge give theirs."""

import math
from functools import cache

import torch
from torch import nn
from torch.nn import functional

WIDTH, CONTEXT, TIME = 32, 48, 96


class ResBlock(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.in_layers = nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))
        self.emb_layers = nn.Sequential(nn.SiLU(), nn.Linear(TIME, outputs))
        last = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.out_layers = nn.Sequential(nn.GroupNorm(32, outputs), nn.SiLU(), nn.Identity(), last)
        self.skip_connection = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x, time):
        return self.skip_connection(x) + self.out_layers(self.in_layers(x) + self.emb_layers(time)[..., None, None])


def attention(*parts):
    mixed = functional.scaled_dot_product_attention(*(p.unflatten(2, (8, -1)).transpose(1, 2) for p in parts))
    return mixed.transpose(1, 2).flatten(2)


class CrossAttention(nn.Module):
    heads = 8

    def __init__(self, width, source):
        super().__init__()
        self.to_q, self.to_k, self.to_v = (nn.Linear(n, width, bias=False) for n in (width, source, source))
        self.to_out = nn.Sequential(nn.Linear(width, width))

    def forward(self, x, source):
        return self.to_out(attention(self.to_q(x), self.to_k(source), self.to_v(source)))


class GEGLU(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.proj = nn.Linear(width, 8 * width)

    def forward(self, x):
        value, gate = self.proj(x).chunk(2, -1)
        return value * functional.gelu(gate)


class FeedForward(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(GEGLU(width), nn.Identity(), nn.Linear(4 * width, width))


class BasicTransformerBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))
        self.attn1, self.attn2 = CrossAttention(width, width), CrossAttention(width, CONTEXT)
        self.ff = FeedForward(width)

    def forward(self, x, context):
        x = x + self.attn1(self.norm1(x), self.norm1(x))
        x = x + self.attn2(self.norm2(x), context)
        return x + self.ff.net(self.norm3(x))


class SpatialTransformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(32, width, eps=1e-6)
        self.proj_in, self.proj_out = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.transformer_blocks = nn.ModuleList([BasicTransformerBlock(width)])

    def forward(self, x, context):
        tokens = self.transformer_blocks[0](self.proj_in(self.norm(x)).flatten(2).mT, context)
        return x + self.proj_out(tokens.mT.reshape(x.shape))


class Downsample(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.op = nn.Conv2d(width, width, 3, 2, 1)

    def forward(self, x):
        return self.op(x)


class Upsample(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x):
        return self.conv(functional.interpolate(x, scale_factor=2))


class UNetModel(nn.Module):
    """`calls` counts its own runs. An "input_block_patch" among the options is applied, as an example of a patch."""

    def __init__(self, *, added=0, seed=0):
        super().__init__()
        a, b, self.calls = 2 * WIDTH, 4 * WIDTH, 0
        self.time_embed = nn.Sequential(nn.Linear(a, TIME), nn.SiLU(), nn.Linear(TIME, TIME))
        if added:
            self.label_emb = nn.Sequential(nn.Sequential(nn.Linear(added, TIME), nn.SiLU(), nn.Linear(TIME, TIME)))
        down = [
            [nn.Conv2d(4, a, 3, padding=1)],
            [ResBlock(a, a), SpatialTransformer(a)],
            [Downsample(a)],
            [ResBlock(a, b)],
        ]
        up = [[ResBlock(2 * b, b)], [ResBlock(a + b, b), Upsample(b)]]
        up += [[ResBlock(a + inputs, a), SpatialTransformer(a)] for inputs in (b, a)]
        self.input_blocks, self.output_blocks = (nn.ModuleList(map(nn.ModuleList, side)) for side in (down, up))
        self.middle_block = nn.ModuleList([ResBlock(b, b), SpatialTransformer(b), ResBlock(b, b)])
        self.out = nn.Sequential(nn.GroupNorm(32, a), nn.SiLU(), nn.Conv2d(a, 4, 3, padding=1))
        generator = torch.Generator().manual_seed(seed)
        for name, weight in self.requires_grad_(False).named_parameters():
            mean, spread = (name.endswith("weight"), 0.2) if weight.ndim == 1 else (0, weight[0].numel() ** -0.5)
            weight.normal_(mean, spread, generator=generator)

    def forward(self, x, timesteps, context, y=None, control=None, transformer_options=None):
        def run(block, h):
            for layer in block:
                h = layer(h, *{ResBlock: [time], SpatialTransformer: [context]}.get(type(layer), []))
            return h

        def controlled(h, place):
            residual = pending[place].pop() if pending.get(place) else None
            return h if residual is None else h + residual

        self.calls += 1
        pending = {place: list(residuals) for place, residuals in (control or {}).items()}
        angles = timesteps[:, None] * torch.exp(-math.log(10000) * torch.arange(WIDTH, device=x.device) / WIDTH)
        time = self.time_embed(torch.cat([angles.cos(), angles.sin()], 1).to(x.dtype))
        time = time if y is None else time + self.label_emb(y)
        skips = []
        for block in self.input_blocks:
            x = controlled(run(block, x), "input")
            for patch in (transformer_options or {}).get("patches", {}).get("input_block_patch", ()):
                x = patch(x)
            skips.append(x)
        x = controlled(run(self.middle_block, x), "middle")
        for block in self.output_blocks:
            x = x[..., : skips[-1].shape[2], : skips[-1].shape[3]]  # as A1111 meets an odd side
            x = run(block, torch.cat([x, controlled(skips.pop(), "output")], 1))
        return self.out(x)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def inputs(rows=2, size=8, tokens=77, seed=0):
    """Latent, timesteps and context, with no two rows alike."""
    times = torch.linspace(801.25, 3, rows)
    return noise(rows, 4, size, size, seed=seed), times, noise(rows, tokens, CONTEXT, seed=seed + 1)


def control(rows=2, size=8, seed=0):
    """What one ControlNet gives."""
    a, b, half = 2 * WIDTH, 4 * WIDTH, size // 2
    shapes = [(a, size, size), (a, size, size), (a, half, half), (b, half, half), (b, half, half)]
    *skips, middle = (noise(rows, *shape, seed=10 * seed + n) for n, shape in enumerate(shapes))
    return {"input": [], "middle": [middle], "output": skips}


@cache
def lora_changes():
    """Weight's name -> what a LoRA adds to it at strength 1."""
    return {
        name: (noise(len(w), 2, seed=n) @ noise(2, w[0].numel(), seed=n + 1)).view(w.shape) * w.std() / 3
        for n, (name, w) in enumerate(UNetModel().named_parameters())
        if name.endswith(("to_q.weight", "to_v.weight", "in_layers.2.weight"))
    }


@cache
def merged(strength):
    """A UNet with that LoRA merged once. Shared between tests: do not change it."""
    unet = UNetModel()
    for name, change in lora_changes().items():
        unet.get_parameter(name).add_(change, alpha=strength)
    return unet


def vae_of(oracle):
    """A diffusers VAE's weights under LDM's names, in modules that cannot run."""
    from support.checkpoints import ldm_vae

    root = nn.Module()
    for name, weight in ldm_vae(oracle).items():
        *path, last = name.split(".")
        layer = root
        for step in path:
            layer = layer._modules.setdefault(step, nn.Module())
        layer.register_parameter(last, nn.Parameter(weight, requires_grad=False))
    return root


def error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    return float((got.float() - want.float()).norm() / want.float().norm())
