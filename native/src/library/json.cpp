#include "library/json.h"

#include <algorithm>
#include <cmath>

namespace impasto {

class JsonParser {
 public:
  explicit JsonParser(std::string_view text) : rest_(text) {}

  Json document() {
    Json whole = value(0);
    skip_spaces();
    expect(rest_.empty(), kNotJson);
    return whole;
  }

 private:
  static constexpr const char* kNotJson = "it holds malformed JSON";
  static constexpr Index kMaxDepth = 32, kMaxValues = 1'000'000;  // SDXL's header has 20,000

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\n\r"), rest_.size())); }

  bool take(std::string_view word) {
    skip_spaces();
    const bool found = starts_with(rest_, word);
    rest_.remove_prefix(found ? word.size() : 0);
    return found;
  }

  char next() {
    expect(!rest_.empty(), kNotJson);
    const char first = rest_[0];
    rest_.remove_prefix(1);
    return first;
  }

  Json value(Index depth) {
    expect(depth < kMaxDepth && ++values_ <= kMaxValues, "its JSON is too deep or too long");
    Json own;
    if (take("null")) return own;
    if (take("\"")) {
      own.kind_ = Json::Kind::text, own.text_ = text();
    } else if (const bool keyed = take("{"); keyed || take("[")) {
      own.kind_ = Json::Kind::container, own.items_ = items(keyed, depth + 1);
    } else {
      own.kind_ = Json::Kind::number, own.number_ = take("true") ? 1 : take("false") ? 0 : number();
    }
    return own;
  }

  std::vector<Json> items(bool keyed, Index depth) {
    std::vector<Json> found;
    while (!take(keyed ? "}" : "]")) {
      expect((found.empty() || take(",")) && (!keyed || take("\"")), kNotJson);
      std::string key = keyed ? text() : "";
      expect(!keyed || take(":"), kNotJson);
      found.emplace_back(value(depth)).key_ = std::move(key);
    }
    return found;
  }

  double number() {
    const std::string_view written = rest_.substr(0, rest_.find_first_not_of("+-.0123456789eE"));
    const std::optional<double> parsed = parse_decimal(written);
    expect(parsed.has_value(), kNotJson);
    rest_.remove_prefix(written.size());
    return *parsed;
  }

  // Halves of surrogate pairs are left apart: no text that the library compares has any.
  std::string text() {
    static constexpr std::string_view kEscapes = "\"\\/bfnrt", kMeanings = "\"\\/\b\f\n\r\t";
    std::string found;
    for (char each; (each = next()) != '"';) {
      if (each != '\\') {
        found += each;
      } else if ((each = next()) == 'u') {
        char32_t code = 0;
        for (int digit = 0; digit < 4; ++digit) code = code << 4 | char32_t(place_in("0123456789abcdef", next() | 32));
        append_utf8(found, code);
      } else {
        found += kMeanings[place_in(kEscapes, each)];
      }
    }
    return found;
  }

  static std::size_t place_in(std::string_view choices, int character) {
    const std::size_t place = choices.find(char(character));
    expect(place != choices.npos, kNotJson);
    return place;
  }

  std::string_view rest_;
  Index values_ = 0;
};

Json Json::parse(std::string_view text) { return JsonParser(text).document(); }

double Json::number() const {
  expect(kind_ == Kind::number, "a value in it is not a number");
  return number_;
}

Index Json::integer(Index least, Index most) const {
  expect(number() >= double(least) && number_ <= double(most) && number_ == std::floor(number_),
         "a number in it is out of range");
  return Index(number_);
}

const std::string& Json::text() const {
  expect(is_text(), "a value in it is not text");
  return text_;
}

std::vector<std::string> Json::texts() const {
  std::vector<std::string> found;
  for (const Json& item : items()) found.push_back(item.text());
  return found;
}

const std::vector<Json>& Json::items() const {
  expect(kind_ == Kind::container, "a value in it is not a list");
  return items_;
}

const Json& Json::at(Index index) const {
  expect(index < length(items()), "a list in it is too short");
  return items_[std::size_t(index)];
}

const Json& Json::operator[](std::string_view key) const {
  if (const Json* found = find(key)) return *found;
  throw Damage("it lacks the field " + std::string(key));
}

const Json* Json::find(std::string_view key) const {
  for (const Json& item : items_) {
    if (item.key_ == key && !item.is_null()) return &item;
  }
  return nullptr;
}

bool Json::same_scalar(const Json& other) const {
  return kind_ == other.kind_ && text_ == other.text_ && std::abs(number_ - other.number_) <= 1e-12 * std::abs(number_);
}

std::optional<double> parse_decimal(std::string_view text) {
  const auto take = [&](std::string_view any) {
    const bool found = !text.empty() && any.find(text[0]) != any.npos;
    text.remove_prefix(found);
    return found;
  };
  const auto sign = [&] { return take("-") ? -1.0 : (take("+"), 1.0); };
  const auto digits = [&](double& value) {
    double count = 0;
    for (; !text.empty() && text[0] >= '0' && text[0] <= '9'; text.remove_prefix(1), ++count) {
      value = value * 10 + (text[0] - '0');
    }
    return count;
  };
  double mantissa = 0, exponent = 0;
  const double own_sign = sign(), whole = digits(mantissa), decimals = take(".") ? digits(mantissa) : 0;
  if (take("eE")) {
    const double exponent_sign = sign();
    if (!digits(exponent)) return std::nullopt;
    exponent *= exponent_sign;
  }
  if (!text.empty() || whole + decimals == 0) return std::nullopt;
  // Small powers of ten are exact, so dividing by one rounds a short decimal correctly.
  const double power = std::pow(10.0, std::abs(exponent - decimals));
  return own_sign * (exponent < decimals ? mantissa / power : mantissa * power);
}

void append_utf8(std::string& text, char32_t code) {
  const int more = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += char(more ? 0xff80 >> more | code >> 6 * more : code);
  for (int left = more - 1; left >= 0; --left) text += char(0x80 | (code >> 6 * left & 63));
}

}  // namespace impasto
