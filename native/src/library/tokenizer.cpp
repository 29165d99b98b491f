#include "library/tokenizer.h"

#include <algorithm>
#include <set>

namespace impasto {
namespace {

constexpr std::uint32_t kEndOfWord = 256;

// The row that starts with these numbers, or null. The search is safe in a table that is not sorted.
template <class Table, class... Numbers>
const std::uint32_t* row_of(const Table& table, Numbers... numbers) {
  const typename Table::value_type key{std::uint32_t(numbers)...};
  const auto found = std::lower_bound(table.begin(), table.end(), key);
  const bool matches =
      found != table.end() && std::equal(key.begin(), key.begin() + sizeof...(numbers), found->begin());
  return matches ? found->data() : nullptr;
}

// Appends what the table has for a character, or else the character.
template <class Table>
void append_mapped(const Table& table, char32_t character, std::u32string& text) {
  const std::uint32_t* const row = row_of(table, character);
  if (!row) text += character;
  for (std::size_t at = 1; row && at < table[0].size() && row[at]; ++at) text += char32_t(row[at]);
}

}  // namespace

Tokenizer::Tokenizer(const Bundle& bundle) {
  const auto read = [&](auto& table, const char* name) {
    table = bundle.table<typename std::decay_t<decltype(table)>::value_type>(std::string("text/") + name);
  };
  read(bytes_, "bytes"), read(kinds_, "kinds"), read(marks_, "marks"), read(merges_, "merges"), read(lower_, "lower");
  read(compositions_, "compositions"), read(decompositions_, "decompositions");
  expect(bytes_.size() == 256, "its vocabulary is cut short");
}

Tokenizer::Kind Tokenizer::kind_of(char32_t character) const {
  const auto after = std::upper_bound(kinds_.begin(), kinds_.end(), std::array<std::uint32_t, 2>{character, ~0u});
  return after == kinds_.begin() ? Kind::other : Kind(after[-1][1] & 3);
}

std::uint32_t Tokenizer::combining_class(char32_t character) const {
  const std::uint32_t* const row = row_of(marks_, character);
  return row ? row[1] : 0;
}

// The character that two make, or 0. Hangul's syllables are a leading consonant, a vowel and perhaps a final.
char32_t Tokenizer::composite(char32_t first, char32_t second) const {
  const char32_t lead = first - 0x1100, vowel = second - 0x1161, syllable = first - 0xac00, last = second - 0x11a8;
  if (lead < 19 && vowel < 21) return 0xac00 + (lead * 21 + vowel) * 28;
  if (syllable < 11172 && syllable % 28 == 0 && last < 27) return first + 1 + last;
  const std::uint32_t* const row = row_of(compositions_, first, second);
  return row ? row[2] : 0;
}

std::u32string Tokenizer::composed(const std::u32string& text) const {
  std::u32string result;
  Index starter = -1;
  for (const char32_t each : text) {
    const std::uint32_t own = combining_class(each);
    const bool reaches = starter >= 0 && (starter == length(result) - 1 || combining_class(result.back()) < own);
    if (const char32_t both = reaches ? composite(result[starter], each) : 0) {
      result[starter] = both;
      continue;
    }
    if (!own) starter = length(result);
    result += each;
  }
  return result;
}

// Unicode's NFC, in lower case.
std::u32string Tokenizer::normalised(std::u32string_view text) const {
  std::u32string apart, small;
  for (const char32_t each : text) append_mapped(decompositions_, each, apart);
  const auto is_mark = [&](char32_t each) { return combining_class(each) != 0; };
  for (auto run = apart.begin(); (run = std::find_if(run, apart.end(), is_mark)) != apart.end();) {
    const auto end = std::find_if_not(run, apart.end(), is_mark);
    std::stable_sort(run, end, [&](char32_t a, char32_t b) { return combining_class(a) < combining_class(b); });
    run = end;
  }
  for (const char32_t each : composed(apart)) append_mapped(lower_, each, small);
  return small;
}

std::vector<Index> Tokenizer::encode(std::u32string_view text) const {
  static constexpr std::u32string_view kStart = U"<|startoftext|>", kEnd = U"<|endoftext|>";
  std::vector<Index> tokens;
  for (;;) {
    const std::size_t start = text.find(kStart), end = text.find(kEnd), mark = std::min(start, end);
    add_words(normalised(text.substr(0, mark)), tokens);
    if (mark == text.npos) return tokens;
    tokens.push_back(mark == start ? kStartToken : kEndToken);
    text.remove_prefix(mark + (mark == start ? kStart : kEnd).size());
  }
}

void Tokenizer::add_words(std::u32string_view text, std::vector<Index>& tokens) const {
  static constexpr std::u32string_view kContractions[] = {U"'s", U"'t", U"'re", U"'ve", U"'m", U"'ll", U"'d"};
  while (!text.empty()) {
    const Kind kind = kind_of(text[0]);
    std::size_t size = 1;
    while (kind != Kind::number && size < text.size() && kind_of(text[size]) == kind) ++size;
    for (const std::u32string_view each : kContractions) {
      size = text.substr(0, each.size()) == each ? each.size() : size;
    }
    if (kind != Kind::space) add_word(text.substr(0, size), tokens);
    text.remove_prefix(size);
  }
}

// Merges neighbours, the lowest token first. Ordered containers keep long words quick.
void Tokenizer::add_word(std::u32string_view word, std::vector<Index>& tokens) const {
  std::string utf8;
  for (const char32_t each : word) append_utf8(utf8, each);
  std::map<Index, Index> symbols;  // each token, by the place of its first byte
  for (const char byte : utf8) symbols.emplace(length(symbols), bytes_[std::uint8_t(byte)][1]);
  symbols.rbegin()->second += kEndOfWord;

  using Symbol = std::map<Index, Index>::iterator;
  const auto merged = [&](Symbol left) -> Index {
    const bool paired = left != symbols.end() && std::next(left) != symbols.end();
    const std::uint32_t* const row = paired ? row_of(merges_, left->second, std::next(left)->second) : nullptr;
    return row ? Index(row[2]) : -1;
  };
  std::set<std::pair<Index, Index>> queue;
  const auto offer = [&](Symbol left) {
    if (const Index token = merged(left); token >= 0) queue.emplace(token, left->first);
  };
  for (Symbol each = symbols.begin(); each != symbols.end(); ++each) offer(each);
  while (!queue.empty()) {
    const auto [token, place] = queue.extract(queue.begin()).value();
    const Symbol left = symbols.find(place);
    if (merged(left) != token) continue;  // one side has been merged since
    left->second = token;
    symbols.erase(std::next(left));
    offer(left);
    if (left != symbols.begin()) offer(std::prev(left));
  }
  for (const auto& symbol : symbols) tokens.push_back(symbol.second);
}

}  // namespace impasto
