"""What --step-cache gains and costs on the demo model: its speed and PSNR against the same job without it.

python bench/step_cache.py [--device cpu] [--threads 2] [--size 256] [--steps 20]
"""

import argparse
import statistics

import numpy as np

import impasto

PROMPTS = ("a red circle and a blue square on a white background", "a yellow star on a purple background")
THRESHOLDS = (0.05, 0.1, 0.2, 0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    job = {"width": options.size, "height": options.size, "steps": options.steps}
    speeds, ratios = ({threshold: [] for threshold in THRESHOLDS} for _ in range(2))
    with impasto.Pipeline.load(device=options.device, threads=options.threads) as pipe:
        for threshold in (0, 1):  # binds both programs
            pipe.generate("", **job | {"steps": 2}, step_cache=threshold)
        for seed in range(4):
            prompt = PROMPTS[seed % len(PROMPTS)]
            plain = pipe.generate(prompt, seed=seed, **job)
            for threshold in THRESHOLDS:
                cached = pipe.generate(prompt, seed=seed, step_cache=threshold, **job)
                error = np.mean((np.asarray(cached.images[0], float) - np.asarray(plain.images[0])) ** 2)
                speeds[threshold].append(plain.passes[0].seconds / cached.passes[0].seconds)
                ratios[threshold].append(10 * np.log10(255**2 / error) if error else np.inf)
    print("| `--step-cache` | Sampling speed | PSNR, median | PSNR, worst |\n|---|---|---|---|")
    for threshold in THRESHOLDS:
        speed, own = statistics.median(speeds[threshold]), ratios[threshold]
        print(f"| {threshold} | {speed:.2f}x | {statistics.median(own):.1f} dB | {min(own):.1f} dB |")


if __name__ == "__main__":
    main()
