#include "library/phase.h"

#include <algorithm>
#include <future>
#include <utility>

namespace impasto {

// A linked routine. Each of its streamed weights has one of two slots, which a thread fills while the other is read.
class StreamedRoutine final : private Addresses {
 public:
  StreamedRoutine(Phase& phase, BoundProgram& owner, const Routine& routine, const Bytes& lists)
      : phase_(phase), fit_(phase.fit_), owner_(owner), slot_bytes_(fit_.slot_bytes(routine)) {
    expect(routine.list_offset + routine.list_bytes <= length(lists), "a list is cut short");
    temporaries_bytes_ = (routine.scratch_bytes + 255) / 256 * 256;
    linked_ = fit_.backend->link(routine, lists.data() + routine.list_offset, *this);
  }

  void run() {
    Filling filling;
    linked_->run([&](Index step) {
      phase_.context_.check_cancelled();
      if (filling.next == length(needs_)) return;
      if (!step) start(filling, needs_[0].weight);
      if (needs_[filling.next].step != step) return;
      const Index weight = needs_[filling.next++].weight;
      start(filling, weight);
      finish(filling);
      if (filling.next == length(needs_)) return;
      if (const Index coming = needs_[filling.next].weight; slots_[coming] != slots_[weight]) start(filling, coming);
    });
  }

 private:
  struct Need {
    Index step, weight;
  };

  struct Filling {
    Index next = 0;            // in `needs_`
    Index held[2] = {-1, -1};  // by each slot, or on its way there
    Index pending = -1;
    std::unique_ptr<Memory> staging;
    std::future<void> done;  // last, so that leaving waits for the thread before anything goes
  };

  Index slot_offset(Index weight) const { return temporaries_bytes_ + slots_.at(weight) * slot_bytes_; }

  void start(Filling& filling, Index weight) {
    if (filling.held[slots_[weight]] == weight) return;
    finish(filling);
    std::uint8_t* to = phase_.scratch_->host();
    if (!to && !filling.staging) filling.staging = phase_.context_.cpu.allocate(slot_bytes_);
    to = to ? to + slot_offset(weight) : filling.staging->host();
    filling.held[slots_[weight]] = filling.pending = weight;
    filling.done = std::async(std::launch::async, [this, weight, to] {
      fit_.backend->pack(phase_.context_.bundle.weights[weight], *phase_.streaming_reader_, to);
    });
  }

  void finish(Filling& filling) {
    if (!filling.done.valid()) return;
    filling.done.get();
    if (!filling.staging) return;
    phase_.scratch_->write(slot_offset(filling.pending), filling.staging->host(), fit_.streamed.at(filling.pending));
  }

  Place locate(Index buffer, Index offset) override {
    const Program& program = owner_.program();
    expect(buffer >= 0 && buffer <= length(program.weights) && offset >= 0, "a list names a buffer that is not there");
    Place place{&owner_.ports(), 0, program.ports_bytes};
    if (buffer) {
      place = place_of(program.weights[buffer - 1]);
    } else if (offset >= program.ports_bytes) {
      place = {phase_.scratch_.get(), 0, temporaries_bytes_}, offset -= program.ports_bytes;
    }
    expect(offset <= place.bytes, "an operand lies outside its buffer");
    return {place.memory, place.offset + offset, place.bytes - offset};
  }

  Place place_of(Index weight) {
    if (!phase_.context_.bundle.weights[weight].shape.is_vector) matrix_ = weight;
    const auto streamed = fit_.streamed.find(weight);
    if (streamed == fit_.streamed.end()) {
      Memory& memory = *phase_.context_.store.at({fit_.backend, weight});
      return {&memory, 0, memory.bytes};
    }
    slots_.emplace(weight, length(slots_) % 2);
    expect(streamed->second <= slot_bytes_ && slot_offset(weight) + slot_bytes_ <= phase_.scratch_->bytes,
           "a list reads a weight unannounced");
    return {phase_.scratch_.get(), slot_offset(weight), streamed->second};
  }

  const NumberType* end_step() override {
    const Index step = steps_++, weight = std::exchange(matrix_, -1);
    if (weight < 0) return nullptr;
    if (slots_.count(weight) && (needs_.empty() || needs_.back().weight != weight)) needs_.push_back({step, weight});
    return &packed_type(phase_.context_.bundle.weights[weight], phase_.context_.sources);
  }

  Phase& phase_;
  const Fit& fit_;
  BoundProgram& owner_;
  const Index slot_bytes_;
  Index temporaries_bytes_, steps_ = 0, matrix_ = -1;
  std::map<Index, Index> slots_;  // by weight
  std::vector<Need> needs_;       // each step that reads another streamed weight than the one before
  std::unique_ptr<LinkedRoutine> linked_;
};

HeldWeights held_in(const WeightStore& store) {
  HeldWeights held;
  for (const auto& [key, memory] : store) held[key] = memory->bytes;
  return held;
}

BoundProgram::BoundProgram(Phase& phase, const Program& program)
    : program_(program), ports_(phase.fit_.backend->allocate(program.ports_bytes)) {
  const Bytes lists = phase.context_.bundle.archive.read(program.name + ".lists");
  for (const Routine& routine : program.routines) {
    routines_.push_back(std::make_unique<StreamedRoutine>(phase, *this, routine, lists));
  }
}

BoundProgram::~BoundProgram() = default;

void BoundProgram::write(const std::string& name, const Floats& values) {
  for (const Port& port : program_.inputs) {
    if (port.name != name) continue;
    expect(!values.empty() && port.floats % length(values) == 0, "an input has the wrong size");
    for (Index at = 0; at < port.floats; at += length(values)) {
      ports_->write(port.offset + 4 * at, values.data(), 4 * length(values));
    }
  }
}

Index BoundProgram::input_floats(const std::string& name) const {
  for (const Port& port : program_.inputs) {
    if (port.name == name) return port.floats;
  }
  return 0;
}

Floats BoundProgram::read(const std::string& name, Index floats) {
  for (const Port& port : program_.outputs) {
    if (port.name == name && port.floats == floats) return read(port);
  }
  throw Damage("a program lacks its output " + name);
}

Floats BoundProgram::read(const Port& port) {
  Floats values(std::size_t(port.floats));
  ports_->read(port.offset, values.data(), 4 * port.floats);
  return values;
}

void BoundProgram::run(Role role) {
  for (Index index = 0; index < length(routines_); ++index) {
    if (program_.routines[index].role == role) run_routine(index);
  }
}

void BoundProgram::run_routine(Index index) { routines_[index]->run(); }

void BoundProgram::hand_over(Index row) {
  for (const Handed& each : program_.handed) {
    const Index floats = each.row.floats;
    expect((row + 1) * floats <= each.table.floats, "a table is too short");
    ports_->write(each.row.offset, read({"", each.table.offset + 4 * row * floats, floats}).data(), 4 * floats);
  }
}

Phase::Phase(const Fit& fit, const PhaseContext& context) : fit_(fit), context_(context) {
  HeldWeights held = held_in(context.store);
  admit(fit, held);
  for (auto each = context.store.begin(); each != context.store.end();) {
    each = held.count(each->first) ? std::next(each) : context.store.erase(each);
  }
  load_weights();
  scratch_ = fit.backend->allocate(fit.scratch_bytes);
  if (!fit.streamed.empty()) {
    streaming_device_ = std::make_unique<Device>(context.cpu.isa(), 1);
    streaming_reader_ = std::make_unique<WeightReader>(context.bundle, context.sources, *streaming_device_);
  }
  for (const Program& program : fit.programs) programs_.emplace_back(*this, program);
}

void Phase::load_weights() {
  Backend& backend = *fit_.backend;
  std::vector<std::pair<Index, Index>> missing;
  for (const auto& each : fit_.resident) {
    if (!context_.store.count({&backend, each.first})) missing.push_back(each);
  }
  WeightReader reader(context_.bundle, context_.sources, context_.cpu.device());
  Index done = 0;
  for (const auto& [weight, bytes] : missing) {
    context_.check_cancelled();
    if (done++ % 16 == 0) context_.on_loading(done - 1, length(missing));
    std::unique_ptr<Memory> memory = backend.allocate(bytes);
    const std::unique_ptr<Memory> staging = memory->host() ? nullptr : context_.cpu.allocate(bytes);
    backend.pack(context_.bundle.weights[weight], reader, (staging ? staging : memory)->host());
    if (staging) memory->write(0, staging->host(), bytes);
    context_.store[{&backend, weight}] = std::move(memory);
  }
  if (done) context_.on_loading(done, done);
}

}  // namespace impasto
