#include "library/job.h"

#include <algorithm>
#include <cmath>

#include "library/opencl_trials.h"

namespace impasto {

Bytes run_job(Model& model, const JobPlan& plan) {
  const RunningJob run(model, plan);
  run.check_cancelled();
  std::optional<CrashMarker> marker;
  if (model.opencl) {
    prepare_kernels(*model.opencl, plan.phases(), run.context);
    marker.emplace(model.opencl->marker_file("running"), false);
  }
  const std::vector<Conditioning> sides = encode_prompts(run);
  return decode(run, sample_latent(run, sides, encode_pictures(run)));
}

RunningJob::RunningJob(Model& own_model, const JobPlan& own_plan)
    : model(own_model),
      bundle(*model.bundle),
      training(model.checkpoint.training),
      plan(own_plan),
      job(plan.job),
      context{bundle,
              model.sources,
              model.cpu,
              model.store,
              [this] { check_cancelled(); },
              [this](Index done, Index total) { report(IMPASTO_STAGE_LOADING, done, total); }} {}

void RunningJob::check_cancelled() const {
  if (job.cancel && job.cancel->cancelled) fail(IMPASTO_CANCELLED, {"The job was cancelled."});
}

void RunningJob::report(std::int32_t stage, Index done, Index total) const {
  if (job.on_progress) job.on_progress(job.user, stage, std::int32_t(done), std::int32_t(total));
  check_cancelled();
}

Floats RunningJob::finite(Floats values, const char* network) const {
  if (all_finite(values)) return values;
  fail(IMPASTO_NOT_FINITE, {"The ", network, " produced NaN or infinity, so there is no picture. ",
                            job.lora_count ? "Try without the LoRAs, or download the model again."
                                           : "Its weights are probably damaged: download the model again."});
}

bool all_finite(const Floats& values) {
  return std::all_of(values.begin(), values.end(), [](float each) { return std::isfinite(each); });
}

}  // namespace impasto
