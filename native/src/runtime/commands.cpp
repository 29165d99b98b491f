#include "runtime/commands.h"

#include <cstring>
#include <string>

#include "runtime/bounds.h"
#include "runtime/fields.h"

namespace impasto {
namespace {

constexpr Index kWordBytes = 8;

// Reads words into fields.
class Reader {
 public:
  Reader(const void* list, Index bytes, Linker& linker)
      : next_(static_cast<const unsigned char*>(list)), left_(bytes), linker_(linker) {}

  Index bytes_left() const { return left_; }

  std::int64_t word() {
    if (left_ < kWordBytes) throw CommandError("the list is cut short");
    std::uint64_t bits = 0;
    for (Index at = 0; at < kWordBytes; ++at) bits |= std::uint64_t{*next_++} << 8 * at;
    left_ -= kWordBytes;
    return std::int64_t(bits);
  }

  Index up_to(Index most, const char* complaint = "a number is out of range") {
    const std::int64_t number = word();
    if (number < 0 || number > most) throw CommandError(complaint);
    return Index(number);
  }

  template <class Number>
  void operator()(Number& field) {
    field = Number(up_to(largest(Number{})));
  }

  void operator()(float& field) {
    const std::int64_t bits = word();
    double number;
    std::memcpy(&number, &bits, sizeof number);
    field = float(number);
  }

  template <class Element>
  void operator()(Element*& field) {
    const std::int64_t number = word();
    const Index offset = up_to(number == -1 ? 0 : largest(Index{}), "an operand lies outside its buffer");
    const Buffer rest = number == -1 ? Buffer{} : linker_.locate(Index(number), offset);
    field = static_cast<Element*>(rest.data);
    if (field) reaches.push_back({&field, rest.bytes});
  }

  std::vector<Reach> reaches;  // of the command that is being read

 private:
  const unsigned char* next_;
  Index left_;
  Linker& linker_;
};

class ListedBuffers final : public Linker {
 public:
  explicit ListedBuffers(const std::vector<Buffer>& buffers) : buffers_(buffers) {}

  Buffer locate(Index number, Index offset) override {
    if (number < 0 || number >= Index(buffers_.size())) throw CommandError("there is no such buffer");
    const Buffer buffer = buffers_[std::size_t(number)];
    if (offset > buffer.bytes) throw CommandError("an operand lies outside its buffer");
    return {static_cast<char*>(buffer.data) + offset, buffer.bytes - offset};
  }

 private:
  const std::vector<Buffer>& buffers_;
};

template <std::size_t Kind = 0>
Command blank_command(std::size_t kind) {
  if constexpr (Kind + 1 < std::variant_size_v<Command>) {
    if (kind != Kind) return blank_command<Kind + 1>(kind);
  }
  return Command(std::in_place_index<Kind>);
}

Command read_command(Reader& reader, Linker& linker, const ListLimits& limits) {
  const Index kind = reader.up_to(std::variant_size_v<Command> - 1, "there is no such command");
  const Index words = reader.up_to(reader.bytes_left() / kWordBytes, "the list is cut short");
  const Index end = reader.bytes_left() - words * kWordBytes;
  Command command = blank_command(std::size_t(kind));
  reader.reaches.clear();
  const auto read_field = [&](auto& field) {
    if (reader.bytes_left() > end) reader(field);
  };
  std::visit([&](auto& each) { for_each_field(each, read_field); }, command);
  if (reader.bytes_left() != end) throw CommandError("it has the wrong count of fields");
  linker.revise(command);
  check_bounds(command, reader.reaches, limits);
  return command;
}

}  // namespace

CommandList::CommandList(const void* list, Index bytes, const std::vector<Buffer>& buffers, Index panel_width)
    : panel_width_(panel_width) {
  ListedBuffers linker(buffers);
  load(list, bytes, linker);
}

CommandList::CommandList(const void* list, Index bytes, Linker& linker, Index panel_width) : panel_width_(panel_width) {
  load(list, bytes, linker);
}

void CommandList::load(const void* list, Index bytes, Linker& linker) {
  Reader reader(list, bytes, linker);
  if (bytes < 4 * kWordBytes || reader.word() != kCommandMagic) throw CommandError("This is not a command list");
  if (const std::int64_t version = reader.word(); version != kCommandVersion) {
    throw CommandError("The command list has version " + std::to_string(version) + ", and this build runs version " +
                       std::to_string(kCommandVersion));
  }
  try {
    ListLimits limits{panel_width_, 0, 0};
    reader(limits.segments);
    reader(limits.spill_bytes);
    while (reader.bytes_left() > 0) commands_.push_back(read_command(reader, linker, limits));
  } catch (const CommandError& error) {
    throw CommandError("Command " + std::to_string(commands_.size()) + " cannot run: " + error.what());
  }
}

void CommandList::run(Device& device, Host& host) const {
  if (device.panel_width() != panel_width_) throw CommandError("The list was loaded for another instruction set");
  const auto perform = [&](const auto& command) {
    if constexpr (std::is_constructible_v<Op, decltype(command)>) {
      device.run(command);
    } else {
      host.perform(command);
    }
  };
  for (const Command& command : commands_) {
    host.before_command();
    std::visit(perform, command);
  }
}

}  // namespace impasto
