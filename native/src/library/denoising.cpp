// The UNet as the function that a sampler calls.
#include <algorithm>
#include <cmath>

#include "library/job.h"

namespace impasto {
namespace {

constexpr Index kUnetChannels = 9;  // the latent, the mask, and the latent of the picture around the mask
constexpr Index kTimeBlock = 16;    // as in runtime/planner.py

// As in models/embeddings.py: cosines and then sines of a timestep, or sines and then cosines of a guidance scale.
void append_waves(Floats& to, double value, Index width, bool of_guidance) {
  const Index half = width / 2;
  for (Index at = 0; at < 2 * half; ++at) {
    const double angle = value * std::pow(10000.0, -double(at % half) / double(half - of_guidance));
    to.push_back(float((at < half) == of_guidance ? std::sin(angle) : std::cos(angle)));
  }
}

Index calls(const RunningJob& run) { return run.plan.paired ? 1 : length(run.plan.sides); }

Index corner_of(const RunningJob& run, Index cell) {
  return cell / (run.plan.size.width / 8) * 8 * run.plan.size.width + cell % (run.plan.size.width / 8) * 8;
}

void condition(const RunningJob& run, BoundProgram& unet, Conditioning rows, const Conditioning& second) {
  expect(unet.input_floats("latent") == kUnetChannels * run.plan.cells(), "an input has the wrong size");
  rows.context.insert(rows.context.end(), second.context.begin(), second.context.end());
  rows.added.insert(rows.added.end(), second.added.begin(), second.added.end());
  Floats guidance;
  const Index width =
      run.bundle.tensors[run.bundle.tensor_named_by(run.bundle.settings["guidance_matrix"])].shape.inputs;
  append_waves(guidance, 1000 * (run.job.cfg_scale - 1), width, true);
  unet.write("context", rows.context);
  unet.write("added", rows.added);
  unet.write("guidance", guidance);
  unet.run(Role::setup);
}

// Where a program has tables, the work that depends only on the timestep is done for a block of steps at once.
void set_timestep(const RunningJob& run, BoundProgram& unet, Index step) {
  const Index block = unet.program().handed.empty() ? 1 : kTimeBlock;
  if (step % block == 0) {
    Floats waves;
    for (Index row = 0; row < block; ++row) {
      const double timestep = run.plan.schedule.timesteps[std::min(step + row, run.plan.schedule.steps() - 1)];
      append_waves(waves, timestep, unet.input_floats("time") / block, false);
    }
    unet.write("time", waves);
    unet.run(Role::times);
  }
  unet.hand_over(step % block);
}

Floats estimate_at(const RunningJob& run, Phase& phase, const Canvas& canvas, const Floats& x, Index step) {
  const double sigma = run.plan.schedule.sigmas[step], c_in = 1 / std::hypot(sigma, 1);
  const double c_out = run.training.predicts_v ? -sigma * c_in : -sigma;
  Floats input(std::size_t(kUnetChannels * run.plan.cells()));
  for (Index at = 0; at < length(x); ++at) {
    float* const cell = &input[at / kLatentChannels * kUnetChannels];
    cell[at % kLatentChannels] = float(c_in) * x[at];
    if (!run.training.inpaints) continue;
    cell[kLatentChannels] = run.is_repainted(corner_of(run, at / kLatentChannels));
    cell[kLatentChannels + 1 + at % kLatentChannels] = canvas.surroundings[at];
  }
  Floats estimate = combined(run.training.predicts_v ? c_in * c_in : 1, x, 0, x);
  const Index rows = 1 + run.plan.paired;
  for (Index call = 0; call < calls(run); ++call) {
    set_timestep(run, phase[call], step);
    phase[call].write("latent", input);
    phase[call].run(Role::step);
    const Floats predictions = phase[call].read("prediction", rows * length(x));
    for (Index row = 0; row < rows; ++row) {
      const Floats own(predictions.begin() + row * length(x), predictions.begin() + (row + 1) * length(x));
      estimate = combined(1, estimate, c_out * run.plan.sides[call + row].weight, own);
    }
  }
  return estimate;
}

// A cell is repainted if any of its pixels is.
void put_back_unmasked(const RunningJob& run, const Floats& source, Floats& estimate) {
  for (Index cell = 0; cell < run.plan.cells(); ++cell) {
    bool repainted = false;
    for (Index at = 0; at < 64; ++at) {
      repainted |= run.is_repainted(corner_of(run, cell) + at / 8 * run.plan.size.width + at % 8);
    }
    if (!repainted) std::copy_n(&source[cell * kLatentChannels], kLatentChannels, &estimate[cell * kLatentChannels]);
  }
}

}  // namespace

Floats sample_latent(const RunningJob& run, const std::vector<Conditioning>& sides, const Canvas& canvas) {
  Phase phase(run.plan.sampling, run.context);
  const Schedule& schedule = run.plan.schedule;
  run.report(IMPASTO_STAGE_SAMPLING, 0, schedule.steps());
  for (Index call = 0; call < calls(run); ++call) {
    condition(run, phase[call], sides[call], run.plan.paired ? sides[1] : Conditioning{});
  }
  NoiseStream noise(run.job.seed, run.job.rng, run.plan.cells());
  const Floats first = noise.next();
  const auto denoise = [&](const Floats& x, Index step) {
    Floats estimate = run.finite(estimate_at(run, phase, canvas, x, step), "UNet");
    if (run.job.mask && !run.training.inpaints) put_back_unmasked(run, canvas.source, estimate);
    preview(run, phase, estimate, step + 1);
    run.report(IMPASTO_STAGE_SAMPLING, step + 1, schedule.steps());
    return estimate;
  };
  const Floats x = combined(schedule.first_noise, first, run.job.image ? 1 : 0, run.job.image ? canvas.source : first);
  return sample(run.job.sampler, schedule, x, denoise, noise);
}

}  // namespace impasto
