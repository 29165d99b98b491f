// Tests of the command list's reader. Each buffer is a copy of exactly its size, so that ASan sees a step outside.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <random>

#include "runtime/fields.h"

namespace impasto {

// A list of one command, whose pointers lead into `arrays`.
class OneCommand {
 public:
  OneCommand(Command command, const std::vector<Buffer>& arrays) : arrays_(arrays) {
    words_ = {kCommandMagic, kCommandVersion, 3, 64, std::int64_t(command.index()), 0};
    std::visit([this](auto& each) { for_each_field(each, *this); }, command);
    words_[5] = std::int64_t(words_.size()) - 6;
  }

  // What is wrong with the reader, or null. `want` is what the command should leave at `out`.
  const char* fault(Device& device, const void* out, const std::vector<char>& want, unsigned seed) {
    const std::optional<CommandList> list = load(words_, device);
    if (!list) return "is refused as a command";
    list->run(device, host_);
    if (out && copies_[number_of(out)] != want) return "gives other bits as a command";
    for (std::size_t shortened = 0; shortened < used_.size(); ++shortened) {
      if (load(words_, device, shortened)) return "is accepted with a buffer that is a byte short";
    }
    std::mt19937 random(seed);
    const auto cut = words_.begin() + 5 + random() % (words_.size() - 5);
    if (load({words_.begin(), cut}, device)) return "is accepted in part";
    for (int round = 0; round < kDamages && want.size() <= kMostDamagedBytes; ++round) {
      std::vector<std::int64_t> damaged = words_;
      std::int64_t& word = damaged[random() % damaged.size()];
      const std::uint64_t old = std::uint64_t(word);
      const std::uint64_t news[] = {0, 1, ~0ull, old + 1, old - 1, 2 * old, old + 4, old ^ 1ull << random() % 64};
      word = std::int64_t(news[random() % std::size(news)]);
      if (const std::optional<CommandList> accepted = load(damaged, device)) accepted->run(device, host_);
    }
    return nullptr;
  }

  template <class Number>
  void operator()(Number field) {
    words_.push_back(std::int64_t(field));
  }
  void operator()(float field) {
    const double number = field;
    std::memcpy(&words_.emplace_back(), &number, sizeof number);
  }
  template <class Element>
  void operator()(Element* field) {
    words_.insert(words_.end(), {field ? std::int64_t(number_of(field)) : -1, 0});
  }

 private:
  static constexpr int kDamages = 12;
  static constexpr std::size_t kMostDamagedBytes = 2048;  // of a result; larger ops would take most of the time

  struct TouchingHost final : Host {
    void perform(const Fill&) override {}
    void perform(const Await&) override {}
    void perform(const Spill& op) override { std::copy_n(static_cast<const char*>(op.data), op.bytes, at(op)); }
    void perform(const Restore& op) override { std::copy_n(at(op), op.bytes, static_cast<char*>(op.data)); }
    void before_command() override {}

    template <class Transfer>
    char* at(const Transfer& op) {
      file.resize(std::size_t(op.bytes));  // a damaged header may allow any position
      return file.data();
    }
    std::vector<char> file;
  };

  std::size_t number_of(const void* pointer) {
    const auto is_it = [=](const Buffer& each) { return each.data == pointer; };
    if (std::none_of(used_.begin(), used_.end(), is_it)) {
      used_.push_back(*std::find_if(arrays_.begin(), arrays_.end(), is_it));
    }
    return std::size_t(std::find_if(used_.begin(), used_.end(), is_it) - used_.begin());
  }

  std::optional<CommandList> load(const std::vector<std::int64_t>& words, Device& device,
                                  std::size_t shortened = ~std::size_t{0}) {
    std::vector<Buffer> buffers;
    copies_.clear();
    for (const Buffer& array : used_) {
      const char* const data = static_cast<const char*>(array.data);
      std::vector<char>& copy = copies_.emplace_back(data, data + array.bytes);
      buffers.push_back({copy.data(), array.bytes - (buffers.size() == shortened)});
    }
    try {
      return CommandList(words.data(), Index(words.size() * sizeof words[0]), buffers, device.panel_width());
    } catch (const CommandError&) {
      return std::nullopt;
    }
  }

  const std::vector<Buffer> arrays_;
  std::vector<Buffer> used_;
  std::vector<std::vector<char>> copies_;
  std::vector<std::int64_t> words_;
  TouchingHost host_;
};

}  // namespace impasto
