// CLIP's byte-pair tokenizer, as in text/tokenizer.py. All that it knows of Unicode is in the bundle's tables.
#pragma once

#include <array>

#include "library/bundle.h"

namespace impasto {

constexpr Index kStartToken = 49406, kEndToken = 49407;

class Tokenizer {
 public:
  enum class Kind { other, space, letter, number };

  explicit Tokenizer(const Bundle& bundle);

  // Without the start and end marks.
  std::vector<Index> encode(std::u32string_view text) const;
  Kind kind_of(char32_t character) const;

 private:
  // Sorted rows.
  template <std::size_t Width>
  using Table = std::vector<std::array<std::uint32_t, Width>>;

  std::u32string normalised(std::u32string_view text) const;
  std::u32string composed(const std::u32string& text) const;
  char32_t composite(char32_t first, char32_t second) const;
  std::uint32_t combining_class(char32_t character) const;
  void add_words(std::u32string_view text, std::vector<Index>& tokens) const;
  void add_word(std::u32string_view word, std::vector<Index>& tokens) const;

  Table<2> bytes_, kinds_, marks_;
  Table<3> merges_, lower_, compositions_;
  Table<5> decompositions_;
};

}  // namespace impasto
