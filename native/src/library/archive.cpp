#include "library/archive.h"

#include <algorithm>
#include <array>

namespace impasto {
namespace {

constexpr Index kMaxMemberBytes = Index{256} << 20;
constexpr const char* kBadStream = "a member's data makes no sense";

// RFC 1951.
class Inflater {
 public:
  Inflater(ByteReader input, Index bytes) : input_(input), bytes_(bytes) {}

  Bytes run() {
    out_.reserve(std::size_t(std::min(bytes_, 1100 * input_.left())));  // no stream expands further
    for (bool last = false; !last;) {
      last = bits(1);
      const Index kind = bits(2);
      expect(kind < 3, kBadStream);
      kind == 0 ? stored_block() : kind == 1 ? fixed_block() : dynamic_block();
    }
    return std::move(out_);
  }

 private:
  // A canonical Huffman code: how many codes each length has, and the symbols in the order of their codes.
  struct Code {
    Code(const std::uint8_t* lengths, Index count) {
      for (int bits = 1, used = 0; bits < 16; ++bits) {
        for (Index symbol = 0; symbol < count; ++symbol) {
          if (lengths[symbol] == bits) symbols[used++] = std::uint16_t(symbol), ++counts[bits];
        }
      }
    }
    std::uint16_t counts[16] = {}, symbols[288] = {};
  };

  Index bits(Index count) {
    for (; held_ < count; held_ += 8) waiting_ |= Index(*input_.skip(1)) << held_;
    const Index value = waiting_ & ((Index{1} << count) - 1);
    waiting_ >>= count, held_ -= count;
    return value;
  }

  Index symbol(const Code& code) {
    Index rank = 0, shorter = 0;  // among the codes of this length, and the count of all shorter ones
    for (int size = 1; size < 16; ++size) {
      rank = 2 * rank + bits(1);
      if (rank < code.counts[size]) return code.symbols[shorter + rank];
      rank -= code.counts[size], shorter += code.counts[size];
    }
    throw Damage(kBadStream);
  }

  void stored_block() {
    waiting_ = held_ = 0;
    const Index count = Index(input_.number(4) & 0xffff);
    const std::uint8_t* const data = input_.skip(count);
    out_.insert(out_.end(), data, data + count);
  }

  void fixed_block() {
    std::uint8_t lengths[288 + 30];
    for (int at = 0; at < 288 + 30; ++at) lengths[at] = at < 144 ? 8 : at < 256 ? 9 : at < 280 ? 7 : at < 288 ? 8 : 5;
    block(Code(lengths, 288), Code(lengths + 288, 30));
  }

  void dynamic_block() {
    static constexpr int kOrder[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    const Index literals = bits(5) + 257, distances = bits(5) + 1, listed = bits(4) + 4;
    std::uint8_t lengths[288 + 32] = {};
    for (Index at = 0; at < listed; ++at) lengths[kOrder[at]] = std::uint8_t(bits(3));
    const Code of_lengths(lengths, 19);
    for (Index at = 0; at < literals + distances;) {
      const Index own = symbol(of_lengths);
      const Index count = own < 16 ? 1 : own == 16 ? 3 + bits(2) : own == 17 ? 3 + bits(3) : 11 + bits(7);
      expect(at + count <= literals + distances && (own != 16 || at), kBadStream);
      std::fill_n(lengths + at, count, std::uint8_t(own < 16 ? own : own == 16 ? lengths[at - 1] : 0));
      at += count;
    }
    block(Code(lengths, literals), Code(lengths + literals, distances));
  }

  // Symbols count up in steps that double after each `run` of them, and further bits give the rest.
  Index ranged(Index own, Index run) {
    const Index extra = own / run - 1;
    return extra < 1 ? own : ((run + own % run) << extra) + bits(extra);
  }

  void block(const Code& literals, const Code& distances) {
    for (Index own; (own = symbol(literals)) != 256;) {
      expect(length(out_) < bytes_, kBadStream);
      if (own < 256) {
        out_.push_back(std::uint8_t(own));
        continue;
      }
      const Index count = own == 285 ? 258 : 3 + ranged(own - 257, 4), back = 1 + ranged(symbol(distances), 2);
      const Index start = length(out_);
      expect(back <= start, kBadStream);
      out_.resize(std::size_t(start + count));
      std::uint8_t* const to = out_.data() + start;
      for (Index at = 0; at < count; ++at) to[at] = to[at - back];
    }
  }

  ByteReader input_;
  const Index bytes_;
  Bytes out_;
  Index waiting_ = 0, held_ = 0;
};

}  // namespace

std::uint32_t crc32(const std::uint8_t* data, Index bytes) {
  static const std::array<std::uint32_t, 256> table = [] {
    std::array<std::uint32_t, 256> rows{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      rows[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) rows[byte] = rows[byte] >> 1 ^ (rows[byte] & 1) * 0xedb88320;
    }
    return rows;
  }();
  const std::uint32_t* const rows = table.data();
  std::uint32_t crc = ~0u;
  for (Index at = 0; at < bytes; ++at) crc = crc >> 8 ^ rows[(crc ^ data[at]) & 255];
  return ~crc;
}

const std::uint8_t* ByteReader::skip(Index bytes) {
  expect(bytes >= 0 && bytes <= left_, "it is cut short");
  left_ -= bytes;
  return (next_ += bytes) - bytes;
}

std::uint64_t ByteReader::number(Index bytes) {
  const std::uint8_t* const data = skip(bytes);
  std::uint64_t value = 0;
  for (Index at = 0; at < bytes; ++at) value |= std::uint64_t{data[at]} << 8 * at;
  return value;
}

Archive::Archive(Bytes data) : data_(std::move(data)) {
  expect(bytes() >= 22 && from(0).number(4) == 0x04034b50, "it is not a ZIP file");
  ByteReader end = from(bytes() - 22);
  expect(end.number(4) == 0x06054b50, "it is cut short");
  end.skip(6);
  const Index count = Index(end.number(2));
  end.skip(4);
  ByteReader directory = from(Index(end.number(4)));
  for (Index index = 0; index < count; ++index) add_member(directory);
}

ByteReader Archive::from(Index offset) const {
  ByteReader reader(data_.data(), bytes());
  reader.skip(offset);
  return reader;
}

void Archive::add_member(ByteReader& directory) {
  expect(directory.number(4) == 0x02014b50, "its directory makes no sense");
  Member own{};
  directory.skip(6);
  own.deflated = directory.number(2) != 0;
  directory.skip(4);
  own.crc = std::uint32_t(directory.number(4));
  own.stored_bytes = Index(directory.number(4)), own.bytes = Index(directory.number(4));
  const Index name_bytes = Index(directory.number(2)), extra_bytes = Index(directory.number(2));
  const Index comment_bytes = Index(directory.number(2));
  directory.skip(8);
  ByteReader local = from(Index(directory.number(4)) + 26);
  const std::uint8_t* const name = directory.skip(name_bytes + extra_bytes + comment_bytes);
  const std::uint64_t lengths = local.number(4);
  local.skip(Index((lengths & 0xffff) + (lengths >> 16)));
  own.data = local.skip(own.stored_bytes);
  expect(own.bytes <= kMaxMemberBytes, "a member is far too large");
  members_[std::string(name, name + name_bytes)] = own;
}

const Archive::Member& Archive::member(const std::string& name) const {
  const auto found = members_.find(name);
  if (found == members_.end()) throw Damage("it lacks " + excerpt(name));
  return found->second;
}

Bytes Archive::read(const std::string& name) const {
  const Member& own = member(name);
  Bytes contents = own.deflated ? Inflater({own.data, own.stored_bytes}, own.bytes).run()
                                : Bytes(own.data, own.data + own.stored_bytes);
  if (length(contents) != own.bytes || crc32(contents.data(), own.bytes) != own.crc) {
    throw Damage("the checksum of " + excerpt(name) + " is wrong");
  }
  return contents;
}

}  // namespace impasto
