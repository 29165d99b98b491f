// The library's exceptions. api.cpp turns them into statuses.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "impasto.h"
#include "ops.h"

namespace impasto {

static_assert(sizeof(Index) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "It needs a 64-bit little-endian CPU");

using Bytes = std::vector<std::uint8_t>;
using Floats = std::vector<float>;

template <class Container>
Index length(const Container& container) {
  return Index(container.size());
}

// A word or a number in a message.
struct Phrase {
  Phrase(const char* words) : text(words) {}
  Phrase(const std::string& words) : text(words) {}
  Phrase(Index number) : text(std::to_string(number)) {}
  std::string text;
};

std::string joined(std::initializer_list<Phrase> phrases);
// Text from a file or a user, made short and printable.
std::string excerpt(std::string_view text);
// Rounded up, as "12 MiB".
std::string mebibytes(Index bytes);

inline bool starts_with(std::string_view text, std::string_view start) { return text.substr(0, start.size()) == start; }
inline bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}
inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }
std::string ascii_lower(std::string text);

struct Error : std::runtime_error {
  Error(impasto_status own, const std::string& message) : std::runtime_error(message), status(own) {}
  impasto_status status;
};

[[noreturn]] void fail(impasto_status status, std::initializer_list<Phrase> message);

// What is wrong with a file, without its name. One that nobody catches is the bundle's, which is read all through a
// job.
struct Damage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

void expect(bool holds, const char* damage);

// OpenCL has failed, so something else has to take over.
struct DriverError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace impasto
