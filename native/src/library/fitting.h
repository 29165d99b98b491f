// How much memory each phase of a job takes, and which of its weights are streamed so that it stays under a cap.
#pragma once

#include <optional>
#include <set>

#include "library/backend.h"

namespace impasto {

// Programs that take turns on one back end. Each has its own ports, and they share their scratch.
struct Fit {
  Backend* backend;
  std::vector<Program> programs;
  std::map<Index, Index> resident, streamed;  // each weight's packed bytes
  Index scratch_bytes;
  Index own_bytes;    // all but the resident weights
  Index total_bytes;  // with them
  Index limit_bytes;  // up to which weights that it does not need may stay
  Index moved_bytes;  // to and from files, each time that it runs

  // A routine's streamed weights pass through two slots above its temporaries, or one if there is only one.
  Index slot_bytes(const Routine& routine) const;
};

class Fitter {
 public:
  Fitter(const Bundle& bundle, const Sources& sources, Index cap) : bundle_(bundle), sources_(sources), cap_(cap) {}

  // The programs with as many of their weights resident as fit beside `other_bytes`, or nothing if they do not fit.
  std::optional<Fit> fit(Backend& backend, std::vector<Program> programs, Index other_bytes);

  // The least cap under which any of the programs that have not fitted would, since the last call.
  Index take_least_cap();

 private:
  const Bundle& bundle_;
  const Sources& sources_;
  const Index cap_;
  Index least_cap_ = kUnlimited;
};

// Weights that are in memory, and their bytes.
using WeightKey = std::pair<Backend*, Index>;
using HeldWeights = std::map<WeightKey, Index>;

// Changes `held` to what is held during a phase: its own weights, and as many of the others as there is room for.
// Returns the bytes that the phase then takes in all.
Index admit(const Fit& fit, HeldWeights& held);

}  // namespace impasto
