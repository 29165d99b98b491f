// A phase of a job while it runs: its weights loaded or streamed, its memory allocated, and its lists linked.
#pragma once

#include <deque>

#include "library/cpu_backend.h"
#include "library/fitting.h"

namespace impasto {

// The packed weights that stay from one phase or job to the next.
using WeightStore = std::map<WeightKey, std::unique_ptr<Memory>>;

HeldWeights held_in(const WeightStore& store);

struct PhaseContext {
  const Bundle& bundle;
  const Sources& sources;
  CpuBackend& cpu;  // whose threads pack the weights
  WeightStore& store;
  std::function<void()> check_cancelled;
  std::function<void(Index done, Index total)> on_loading;
};

class StreamedRoutine;
class Phase;

class BoundProgram {
 public:
  BoundProgram(Phase& phase, const Program& program);
  ~BoundProgram();

  // Fills each input of this name, if there is any, with copies of the values.
  void write(const std::string& name, const Floats& values);
  Index input_floats(const std::string& name) const;  // 0 if there is none
  Floats read(const std::string& name, Index floats);
  Floats read(const Port& port);
  void run(Role role);
  void run_routine(Index index);
  // Puts one row of each table that the "times" routine has made where the step reads it.
  void hand_over(Index row);

  const Program& program() const { return program_; }
  Memory& ports() { return *ports_; }

 private:
  const Program& program_;
  const std::unique_ptr<Memory> ports_;
  std::vector<std::unique_ptr<StreamedRoutine>> routines_;
};

class Phase {
 public:
  Phase(const Fit& fit, const PhaseContext& context);

  BoundProgram& operator[](Index program) { return programs_[std::size_t(program)]; }

 private:
  friend class BoundProgram;
  friend class StreamedRoutine;
  void load_weights();

  const Fit& fit_;
  const PhaseContext& context_;
  std::unique_ptr<Memory> scratch_;
  // Streamed weights are packed by one thread, beside those that run the kernels.
  std::unique_ptr<Device> streaming_device_;
  std::unique_ptr<WeightReader> streaming_reader_;
  std::deque<BoundProgram> programs_;
};

}  // namespace impasto
