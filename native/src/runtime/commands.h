// The command list: one routine of a plan as plain data, and the interpreter that checks it and runs it.
//
// A list is little-endian 64-bit words:
//
//     kCommandMagic, kCommandVersion, the count of segments, the bytes of the spill file, then the commands
//
// A command is its place in `Command`, the count of words that follow, and its fields in the order of fields.h. A float
// is written as a double. A pointer is two words, the number of a buffer and an offset in bytes, and buffer -1 is null.
// So a list holds no address: whoever loads it supplies the buffers. A command may stop short of its last fields, which
// are then zero or null, so a bundle stays valid when an op gains a field.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <variant>
#include <vector>

#include "device.h"

namespace impasto {

constexpr std::int64_t kCommandMagic = 0x53444d43504d49;  // "IMPCMDS"
constexpr std::int64_t kCommandVersion = 1;

// Starts to fill a slot with one segment of streamed weights. The host knows which weights those are, and their places.
struct Fill {
  Index segment;
};

// Waits until that is done.
struct Await {
  Index segment;
};

// Writes bytes to a position in the spill file.
struct Spill {
  const void* data;
  Index bytes, position;
};

// Reads them back.
struct Restore {
  void* data;
  Index bytes, position;
};

// New kinds go at the end, so that the others keep their numbers.
using Command = std::variant<Fill, Await, Spill, Restore, Linear, Conv, Pointwise, GroupStats, Norm, Rope, Attention,
                             Quantise, Hadamard, Emphasis>;

struct Buffer {
  void* data;
  Index bytes;
};

// A list is damaged, of another version, or does not suit its buffers.
struct CommandError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// What a list needs of the program that runs it. An exception from any member stops the list.
class Host {
 public:
  virtual void perform(const Fill&) = 0;
  virtual void perform(const Await&) = 0;
  virtual void perform(const Spill&) = 0;
  virtual void perform(const Restore&) = 0;
  virtual void before_command() = 0;  // the chance to cancel

 protected:
  ~Host() = default;
};

// For a loader that places weights, or learns their types, only as it reads a list.
class Linker {
 public:
  // The memory from this offset to the end of the buffer. Throws CommandError if there is none.
  virtual Buffer locate(Index buffer, Index offset) = 0;
  // May change a command once its operands are located, and before it is checked.
  virtual void revise(Command&) {}

 protected:
  ~Linker() = default;
};

class CommandList {
 public:
  // Throws CommandError unless every command is one that the kernels can run, and stays within its buffers. Those have
  // to outlive the list. `panel_width` is that of the instruction set for which the weights are packed.
  CommandList(const void* list, Index bytes, const std::vector<Buffer>& buffers, Index panel_width);
  CommandList(const void* list, Index bytes, Linker& linker, Index panel_width);

  // Allocates nothing.
  void run(Device& device, Host& host) const;

 private:
  void load(const void* list, Index bytes, Linker& linker);

  Index panel_width_;
  std::vector<Command> commands_;
};

}  // namespace impasto
