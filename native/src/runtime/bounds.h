// Checks a command against the memory that its pointers lead to, and against what its kernel takes for granted.
#pragma once

#include "runtime/commands.h"

namespace impasto {

// A pointer of a command, known by the address of its field, and the bytes from there to the end of its buffer.
struct Reach {
  const void* field;
  Index bytes;
};

struct ListLimits {
  Index panel_width, segments, spill_bytes;
};

// Throws CommandError. `reaches` has an entry for each pointer that is not null.
void check_bounds(const Command& command, std::vector<Reach> reaches, const ListLimits& limits);

}  // namespace impasto
