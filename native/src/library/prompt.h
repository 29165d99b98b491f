// Prompts as text/prompts.py reads them: emphasis, BREAK, and chunks of 75 tokens.
#pragma once

#include "library/tokenizer.h"

namespace impasto {

constexpr Index kChunkTokens = 75, kChunkLength = 77;

// What a text encoder sees in one call: tokens, each with its weight.
using Chunk = std::vector<std::pair<Index, double>>;

struct Prompt {
  std::vector<Chunk> chunks;  // at least one
  bool blank;
  std::string unread_mark;  // the first piece of syntax that Python reads and the library does not, if any
};

Prompt parse_prompt(const Tokenizer& tokenizer, const char* text);

// Scales each row of a chunk's encoding by its token's weight, then restores the mean of the whole.
void apply_emphasis(const Chunk& chunk, Floats& hidden);

}  // namespace impasto
