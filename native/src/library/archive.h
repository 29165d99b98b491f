// A ZIP file in memory, with stored or deflated members. It is read here so that building the library needs no other.
#pragma once

#include <map>

#include "library/error.h"

namespace impasto {

std::uint32_t crc32(const std::uint8_t* data, Index bytes);

// Little-endian numbers, in turn. Reading past the end throws Damage.
class ByteReader {
 public:
  ByteReader(const std::uint8_t* data, Index bytes) : next_(data), left_(bytes) {}
  Index left() const { return left_; }
  const std::uint8_t* skip(Index bytes);
  std::uint64_t number(Index bytes);

 private:
  const std::uint8_t* next_;
  Index left_;
};

class Archive {
 public:
  // Checks every member's place, and throws Damage.
  explicit Archive(Bytes data);

  Index bytes() const { return length(data_); }
  bool has(const std::string& name) const { return members_.count(name) != 0; }
  Bytes read(const std::string& name) const;
  std::uint32_t checksum(const std::string& name) const { return member(name).crc; }

 private:
  struct Member {
    const std::uint8_t* data;
    Index stored_bytes, bytes;
    std::uint32_t crc;
    bool deflated;
  };
  ByteReader from(Index offset) const;
  void add_member(ByteReader& directory);
  const Member& member(const std::string& name) const;

  const Bytes data_;
  std::map<std::string, Member> members_;
};

}  // namespace impasto
