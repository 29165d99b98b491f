// Runs a job, from prompts to pixels.
#pragma once

#include "library/job_plan.h"

struct impasto_cancel_token {
  std::atomic<bool> cancelled{false};
};

namespace impasto {

// Throws DriverError if OpenCL fails, after which the job can be planned and run again.
Bytes run_job(Model& model, const JobPlan& plan);

// What a job's phases have in common.
struct RunningJob {
  RunningJob(Model& own_model, const JobPlan& own_plan);

  Index pixels() const { return plan.size.width * plan.size.height; }
  bool is_repainted(Index pixel) const { return !job.mask || job.mask[pixel] >= kRepainted; }
  void check_cancelled() const;
  void report(std::int32_t stage, Index done, Index total) const;
  // The values, unless one of them is NaN or infinite.
  Floats finite(Floats values, const char* network) const;

  Model& model;
  const Bundle& bundle;
  const Training& training;
  const JobPlan& plan;
  const impasto_job& job;
  const PhaseContext context;
};

bool all_finite(const Floats& values);

// One side's inputs of the UNet.
struct Conditioning {
  Floats context, added;
};

// The latents of the job's image, and of what an inpainting model keeps of it.
struct Canvas {
  Floats source, surroundings;
};

// The phases, in order.
std::vector<Conditioning> encode_prompts(const RunningJob& run);
Canvas encode_pictures(const RunningJob& run);
Floats sample_latent(const RunningJob& run, const std::vector<Conditioning>& sides, const Canvas& canvas);
Bytes decode(const RunningJob& run, const Floats& latent);

void preview(const RunningJob& run, Phase& phase, const Floats& estimate, Index done);

}  // namespace impasto
