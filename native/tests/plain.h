// Every op as plain loops in double precision. They share nothing with the kernels but the ops' descriptions.
#pragma once

#include <vector>

#include "ops.h"

namespace impasto::plain {

using Result = std::vector<double>;

double element(const void* array, Storage storage, Index at);

// The nearest number that the type holds, short of overflow.
double rounded(double x, Storage storage);

// `weights` is [outputs][inputs] or [outputs][inputs][3][3]; the op's own packed weights are not read.
// One weight of a quantised row, as GGUF stores it. The types with a minimum for each 32 inputs are left out.
float weight(const unsigned char* row, Blocks type, Index input);

Result evaluate(const Linear& op, const std::vector<float>& weights);
Result evaluate(const Conv& op, const std::vector<float>& weights);
Result evaluate(const Pointwise& op);
Result evaluate(const GroupStats& op);
Result evaluate(const Norm& op);
Result evaluate(const Rope& op);
Result evaluate(const Hadamard& op);
Result evaluate(const Emphasis& op);
Result evaluate(const Attention& op);

}  // namespace impasto::plain
