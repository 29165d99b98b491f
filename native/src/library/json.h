// JSON, for safetensors' headers and the bundle. It is read here so that building the library needs no other.
#pragma once

#include <optional>

#include "library/error.h"

namespace impasto {

// Whatever is malformed, absent or of another kind than is asked for throws Damage.
class Json {
 public:
  static Json parse(std::string_view text);
  static Json parse(const Bytes& text) { return parse({reinterpret_cast<const char*>(text.data()), text.size()}); }

  bool is_null() const { return kind_ == Kind::null; }
  bool is_text() const { return kind_ == Kind::text; }
  double number() const;  // true and false are 1 and 0
  Index integer(Index least = 0, Index most = Index{1} << 50) const;
  const std::string& text() const;
  std::vector<std::string> texts() const;
  const std::vector<Json>& items() const;          // of an array, or an object's values
  const std::string& key() const { return key_; }  // of an object's value

  const Json& at(Index index) const;
  const Json& operator[](std::string_view key) const;
  const Json* find(std::string_view key) const;  // null if there is none, or if its value is null
  bool same_scalar(const Json& other) const;

 private:
  friend class JsonParser;
  enum class Kind { null, number, text, container } kind_ = Kind::null;
  double number_ = 0;
  std::string key_, text_;
  std::vector<Json> items_;
};

// A decimal number such as -1.5e3, whatever the app's locale.
std::optional<double> parse_decimal(std::string_view text);

void append_utf8(std::string& text, char32_t code);

}  // namespace impasto
