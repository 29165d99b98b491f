#include "library/prompt.h"

#include <algorithm>
#include <cctype>
#include <cmath>

namespace impasto {
namespace {

constexpr Index kMaxCharacters = 20'000, kMaxNesting = 64, kMaxWeight = 1000;
constexpr Index kComma = 267, kCommaReach = 20;  // a full chunk is cut at a comma among this many last tokens
constexpr char32_t kBreak = 0;                   // no text holds it

std::u32string decoded(std::string_view text) {
  std::u32string codes;
  for (std::size_t at = 0; at < text.size();) {
    const std::size_t start = at;
    const std::uint8_t lead = std::uint8_t(text[at++]);
    const int more = lead < 0xc0 ? 0 : lead < 0xe0 ? 1 : lead < 0xf0 ? 2 : 3;
    char32_t code = lead & (more ? 63 >> more : 127);
    while (at <= start + more && at < text.size()) code = code << 6 | (text[at++] & 63);
    std::string again;
    append_utf8(again, code);
    if (again != text.substr(start, at - start) || code > 0x10ffff || code >> 11 == 0xd800 >> 11) {
      fail(IMPASTO_INVALID_ARGUMENT, {"The prompt is not valid Unicode. Pass it as UTF-8."});
    }
    codes += code;
    if (length(codes) > kMaxCharacters) {
      fail(IMPASTO_INVALID_ARGUMENT, {"The prompt is far too long. Shorten it to ", kMaxCharacters, " characters."});
    }
  }
  return codes;
}

// Takes the markup out of a text and gives each character a weight. Round and square brackets nest independently.
class EmphasisReader {
 public:
  EmphasisReader(const Tokenizer& tokenizer, std::u32string_view text) : tokenizer_(tokenizer), text_(text) {
    while (at_ < text_.size()) read_lexeme();
    while (!round_.empty()) close(round_, 1.1);
    while (!square_.empty()) close(square_, 1 / 1.1);
  }

  struct Piece {
    std::u32string text;
    double weight;
  };
  std::vector<Piece> pieces;

 private:
  char32_t peek(std::size_t at) const { return at < text_.size() ? text_[at] : 0; }

  bool is_word(char32_t each) const { return each == '_' || tokenizer_.kind_of(each) >= Tokenizer::Kind::letter; }

  void add(std::size_t count) {
    pieces.push_back({std::u32string(text_.substr(at_, count)), 1});
    at_ += count;
  }

  void read_lexeme() {
    const char32_t each = text_[at_];
    if (each == '\\') {
      add(std::u32string_view(U"\\()[]").find(peek(++at_)) != text_.npos);
    } else if (each == '(' || each == '[') {
      (each == '(' ? round_ : square_).push_back(pieces.size()), ++at_;
      if (length(round_) + length(square_) > kMaxNesting) {
        fail(IMPASTO_INVALID_ARGUMENT, {"The prompt nests brackets too deeply. Write a weight as (word:1.5)."});
      }
    } else if (each == ')' && !round_.empty()) {
      close(round_, 1.1), ++at_;
    } else if (each == ']' && !square_.empty()) {
      close(square_, 1 / 1.1), ++at_;
    } else if (text_.substr(at_, 5) == U"BREAK" && !is_word(peek(at_ - 1)) && !is_word(peek(at_ + 5))) {
      pieces.push_back({{kBreak}, 1}), at_ += 5;
    } else if (each != ':' || round_.empty() || !read_weight()) {
      add(1);
    }
  }

  bool read_weight() {
    std::size_t at = at_ + 1;
    std::string number;
    const auto skip_spaces = [&] {
      while (tokenizer_.kind_of(peek(at)) == Tokenizer::Kind::space) ++at;
    };
    skip_spaces();
    if (peek(at) == '+' || peek(at) == '-') number += char(text_[at++]);
    const std::size_t digits = at;
    while (peek(at) == '.' || (peek(at) >= '0' && peek(at) <= '9')) number += char(text_[at++]);
    if (at == digits) return false;
    skip_spaces();
    if (peek(at) != ')') return false;
    const std::optional<double> weight = parse_decimal(number);
    if (!weight) {
      fail(IMPASTO_INVALID_ARGUMENT, {"The prompt weight ", excerpt(number), " is not a number. Write (word:1.2)."});
    }
    close(round_, *weight), at_ = at + 1;
    return true;
  }

  void close(std::vector<std::size_t>& open, double weight) {
    for (std::size_t index = open.back(); index < pieces.size(); ++index) pieces[index].weight *= weight;
    open.pop_back();
  }

  const Tokenizer& tokenizer_;
  const std::u32string_view text_;
  std::size_t at_ = 0;
  std::vector<std::size_t> round_, square_;  // the first piece of each open bracket
};

void add_token(std::vector<Chunk>& chunks, Index token, double weight) {
  if (length(chunks.back()) == kChunkTokens) {
    // Keep a phrase whole by moving it to the next chunk, unless this token ends it anyway.
    Chunk& full = chunks.back();
    const auto reach = full.rbegin() + (token == kComma ? 0 : kCommaReach);
    const auto comma = std::find_if(full.rbegin(), reach, [](const auto& each) { return each.first == kComma; });
    Chunk phrase(comma == reach ? full.end() : comma.base(), full.end());
    full.resize(full.size() - phrase.size());
    chunks.push_back(std::move(phrase));
  }
  chunks.back().emplace_back(token, weight);
}

// The first mark that is syntax to Python and would be drawn as a word here, or nothing. A backslash makes it text.
std::string_view unread_mark(std::string_view text) {
  const auto is_one_of = [&](std::size_t at, std::string_view marks) {
    return at < text.size() && marks.find(text[at]) != marks.npos;
  };
  const auto is_word = [&](std::size_t at) {
    return at < text.size() && (std::isalnum(text[at] & 255) || text[at] == '_');
  };
  std::string open;  // the brackets around `at`
  for (std::size_t at = 0; at < text.size(); at += 1 + (text[at] == '\\')) {
    const auto starts = [&](std::string_view mark) { return text.substr(at, mark.size()) == mark; };
    const char inner = open.empty() ? 0 : open.back();
    if (starts("#") || (starts(":") && inner == '[') || (starts("|") && (inner == '[' || inner == '{'))) {
      return text.substr(at, 1);
    }
    if (starts("/*") || (starts("//") && (at == 0 || is_one_of(at - 1, " ,\t\n")))) return text.substr(at, 2);
    if (starts("AND") && !is_word(at - 1) && !is_word(at + 3)) return "AND";
    if (starts("embedding:")) return ":";
    if (is_one_of(at, "([{")) open += text[at];
    if (is_one_of(at, ")]}") && inner) open.pop_back();
  }
  return {};
}

}  // namespace

Prompt parse_prompt(const Tokenizer& tokenizer, const char* text) {
  const std::u32string codes = decoded(text = text ? text : "");
  if (const std::string small = ascii_lower(text); contains(small, "<lora:") || contains(small, "<lyco:")) {
    fail(IMPASTO_INVALID_ARGUMENT, {"The prompt has a LoRA tag. Take it out, and name the file in the job's `loras`."});
  }
  const auto is_space = [&](char32_t each) { return tokenizer.kind_of(each) == Tokenizer::Kind::space; };
  Prompt prompt{{{}}, std::all_of(codes.begin(), codes.end(), is_space), std::string(unread_mark(text))};
  const std::vector<EmphasisReader::Piece> pieces = EmphasisReader(tokenizer, codes).pieces;
  const std::u32string broken(1, kBreak);
  for (auto piece = pieces.begin(); piece != pieces.end();) {
    if (piece->text == broken) {
      prompt.chunks.emplace_back(), ++piece;
      continue;
    }
    const double weight = piece->weight;
    if (!(std::abs(weight) <= kMaxWeight)) {
      fail(IMPASTO_INVALID_ARGUMENT, {"The prompt has a huge weight. Keep weights within ", kMaxWeight, " of zero."});
    }
    std::u32string run;  // each run of equal weight is tokenized by itself
    for (; piece != pieces.end() && piece->text != broken && piece->weight == weight; ++piece) run += piece->text;
    for (const Index token : tokenizer.encode(run)) add_token(prompt.chunks, token, weight);
  }
  if (prompt.chunks.size() > 1 && prompt.chunks.back().empty()) prompt.chunks.pop_back();
  return prompt;
}

void apply_emphasis(const Chunk& chunk, Floats& hidden) {
  if (std::all_of(chunk.begin(), chunk.end(), [](const auto& each) { return each.second == 1; })) return;
  const Index width = length(hidden) / kChunkLength;
  const auto weight_of = [&](Index at) {
    const Index place = at / width - 1;
    return place >= 0 && place < length(chunk) ? chunk[place].second : 1.0;
  };
  double old_sum = 0, new_sum = 0, old_size = 0, new_size = 0;
  for (Index at = 0; at < length(hidden); ++at) {
    const double own = hidden[at], weighted = own * weight_of(at);
    old_sum += own, new_sum += weighted, old_size += std::abs(own), new_size += std::abs(weighted);
  }
  // Near a mean of zero the restoring factor is arbitrary and could flip or blow up the prompt, so it is left out.
  double factor = std::abs(old_sum) > 1e-5 * old_size && new_sum != 0 ? old_sum / new_sum : 1;
  if (const double growth = factor * new_size / old_size; !(growth >= 0.1 && growth <= 10)) factor = 1;
  for (Index at = 0; at < length(hidden); ++at) hidden[at] = float(hidden[at] * weight_of(at) * factor);
}

}  // namespace impasto
