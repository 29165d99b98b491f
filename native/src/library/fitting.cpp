#include "library/fitting.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace impasto {
namespace {

constexpr Index kAlignment = 256, kPageBytes = 16 << 10;

Index rounded_up(Index bytes, Index unit) { return (bytes + unit - 1) / unit * unit; }

// The slots that one routine needs for the weights that are streamed so far.
struct Ring {
  const Routine* routine;
  std::set<Index> weights;
  Index count = 0, largest = 0;

  Index slots_bytes() const { return std::min<Index>(count, 2) * rounded_up(largest, kAlignment); }
};

// Starts with every weight resident, and streams one more at a time.
class Residency {
 public:
  Residency(Fit& fit, const Bundle& bundle, const Sources& sources, Index other_bytes)
      : fit_(fit), limits_(fit.backend->limits()), fixed_bytes_(other_bytes) {
    std::set<Index> every_step;
    Index merging_bytes = 0;
    for (const Program& program : fit.programs) {
      fixed_bytes_ += program.ports_bytes, largest_buffer_ = std::max(largest_buffer_, program.ports_bytes);
      for (const Index weight : program.weights) fit.resident[weight] = 0;
      for (const Routine& routine : program.routines) {
        rings_.push_back({&routine, {routine.weights.begin(), routine.weights.end()}});
        if (routine.role == Role::step) every_step.insert(routine.weights.begin(), routine.weights.end());
        fixed_bytes_ += 4 * routine.list_bytes;  // as it is stored, and as it is linked
        fit.moved_bytes += 4 * routine.spill_bytes;
      }
    }
    for (auto& [number, bytes] : fit.resident) {
      const Weight& weight = bundle.weights[number];
      bytes = fit.backend->packed_bytes(weight, packed_type(weight, sources));
      resident_bytes_ += rounded_up(bytes, kPageBytes), largest_weight_ = std::max(largest_weight_, bytes);
      Index own_merging = 0;
      for (const Index tensor : weight.tensors) {
        own_merging = std::max(own_merging, WeightReader::merging_bytes(sources[tensor]));
      }
      merging_bytes = std::max(merging_bytes, own_merging);
      if (!weight.shape.is_vector) order_.emplace_back(every_step.count(number), own_merging > 0, bytes, number);
    }
    // What is read at every step stays longest, then what has to be merged, then what would enlarge the slots.
    std::sort(order_.rbegin(), order_.rend());
    fixed_bytes_ += merging_bytes;
    update();
  }

  bool suits_device() const {
    return std::max({largest_buffer_, largest_weight_, fit_.scratch_bytes}) <= limits_.largest_buffer &&
           largest_buffer_ + fit_.scratch_bytes + resident_bytes_ <= limits_.all_buffers;
  }

  bool stream_one_more() {
    if (order_.empty()) return false;
    const auto [is_of_step, is_merged, bytes, number] = order_.back();
    order_.pop_back();
    fit_.streamed.insert(fit_.resident.extract(number));
    resident_bytes_ -= rounded_up(bytes, kPageBytes);
    for (Ring& ring : rings_) {
      if (!ring.weights.count(number)) continue;
      ++ring.count, ring.largest = std::max(ring.largest, bytes);
      if (ring.routine->role == Role::step) fit_.moved_bytes += bytes;
    }
    update();
    return true;
  }

 private:
  void update() {
    Index staging_bytes = largest_weight_;
    fit_.scratch_bytes = kAlignment;
    for (const Ring& ring : rings_) {
      const Index top = rounded_up(ring.routine->scratch_bytes, kAlignment) + ring.slots_bytes();
      fit_.scratch_bytes = std::max(fit_.scratch_bytes, top),
      staging_bytes = std::max(staging_bytes, ring.slots_bytes());
    }
    fit_.own_bytes = fixed_bytes_ + fit_.scratch_bytes + (limits_.addressable ? 0 : staging_bytes);
    fit_.total_bytes = fit_.own_bytes + resident_bytes_;
  }

  Fit& fit_;
  const BackendLimits limits_;
  Index fixed_bytes_, resident_bytes_ = 0, largest_buffer_ = 0, largest_weight_ = 0;
  std::vector<Ring> rings_;
  std::vector<std::tuple<bool, bool, Index, Index>> order_;  // the last is the next to be streamed
};

}  // namespace

Index Fit::slot_bytes(const Routine& routine) const {
  Index largest = 0;
  for (const Index weight : routine.weights) {
    if (const auto found = streamed.find(weight); found != streamed.end()) largest = std::max(largest, found->second);
  }
  return rounded_up(largest, kAlignment);
}

std::optional<Fit> Fitter::fit(Backend& backend, std::vector<Program> programs, Index other_bytes) {
  Fit fit{&backend, std::move(programs), {}, {}, 0, 0, 0, std::min(cap_, backend.limits().all_buffers), 0};
  Residency residency(fit, bundle_, sources_, other_bytes);
  do {
    if (!residency.suits_device()) continue;
    if (fit.total_bytes <= cap_) return fit;
    least_cap_ = std::min(least_cap_, fit.total_bytes);
  } while (residency.stream_one_more());
  return std::nullopt;
}

Index Fitter::take_least_cap() { return std::exchange(least_cap_, kUnlimited); }

Index admit(const Fit& fit, HeldWeights& held) {
  const auto is_idle = [&](const WeightKey& key) {
    return key.first != fit.backend || !fit.resident.count(key.second);
  };
  Index total = fit.total_bytes;
  for (auto each = held.begin(); each != held.end();) {
    const Index more = is_idle(each->first) ? rounded_up(each->second, kPageBytes) : 0;
    if (more && total + more > fit.limit_bytes) {
      each = held.erase(each);
    } else {
      total += more, ++each;
    }
  }
  for (const auto& [weight, bytes] : fit.resident) held[{fit.backend, weight}] = bytes;
  return total;
}

}  // namespace impasto
