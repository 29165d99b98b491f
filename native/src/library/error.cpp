#include "library/error.h"

namespace impasto {

std::string joined(std::initializer_list<Phrase> phrases) {
  std::string text;
  for (const Phrase& phrase : phrases) text += phrase.text;
  return text;
}

std::string excerpt(std::string_view text) {
  std::string shown(text.substr(0, 120));
  for (char& each : shown) each = each >= ' ' && each <= '~' ? each : '?';
  return shown;
}

std::string mebibytes(Index bytes) { return joined({(bytes + (1 << 20) - 1) >> 20, " MiB"}); }

std::string ascii_lower(std::string text) {
  for (char& each : text) each = each >= 'A' && each <= 'Z' ? char(each - 'A' + 'a') : each;
  return text;
}

void fail(impasto_status status, std::initializer_list<Phrase> message) { throw Error(status, joined(message)); }

void expect(bool holds, const char* damage) {
  if (!holds) throw Damage(damage);
}

}  // namespace impasto
