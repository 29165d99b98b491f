// No OpenCL kernel runs in a job until it has given the CPU's results on random data.
#pragma once

#include "library/opencl_backend.h"
#include "library/phase.h"

namespace impasto {

// Builds and tries the kernels that these phases need, and throws DriverError if one fails. A pass is remembered in the
// cache folder. A failure is not, since its cause may be gone by the next start.
void prepare_kernels(OpenClBackend& opencl, const std::vector<const Fit*>& phases, const PhaseContext& context);

}  // namespace impasto
