// Noise, schedules and samplers, as in src/impasto/sampling/. Latents are [height][width][4].
#pragma once

#include <functional>
#include <random>

#include "library/bundle.h"

namespace impasto {

constexpr Index kLatentChannels = 4;

// Successive draws of a latent's noise.
class NoiseStream {
 public:
  NoiseStream(std::uint64_t seed, std::int32_t rng, Index cells);
  Floats next();

 private:
  void draw_philox(Floats& values);
  void draw_twister(Floats& values);

  const std::uint64_t seed_;
  const std::int32_t rng_;
  const Index cells_;
  std::uint32_t draws_ = 0;
  std::mt19937 twister_;
};

struct Schedule {
  Schedule(const Bundle& bundle, const impasto_job& job, bool zero_terminal_snr);

  Index steps() const { return length(timesteps); }  // those that run

  std::vector<double> sigmas;  // one more than the steps: the last is 0
  std::vector<double> timesteps;
  double first_noise;  // the scale of the noise that the run starts with
};

// The estimate of the finished latent at a step.
using Denoise = std::function<Floats(const Floats& x, Index step)>;

Floats sample(std::int32_t sampler, const Schedule& schedule, Floats x, const Denoise& denoise, NoiseStream& noise);

// a * x + b * y
Floats combined(double a, const Floats& x, double b, const Floats& y);

}  // namespace impasto
