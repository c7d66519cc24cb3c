#include "fuzz/target.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "io/printable.h"
#include "support/random.h"

namespace flexattn::fuzz {

Target find_target(std::string_view name) {
  for (const auto make : {parser_target, safetensors_target, capi_target}) {
    if (Target target = make(); target.name == name) {
      return target;
    }
  }
  report("the targets are parser, safetensors and capi, not", name);
}

void report(std::string_view what, std::string_view detail) {
  std::fprintf(stderr, "Finding: %s %s\n", escaped(what).c_str(), escaped(detail).c_str());
  std::abort();
}

void expect_readable(std::string_view message) {
  expect(!message.empty() && io::printable(message) == message, "an unreadable message:", message);
}

std::map<std::string_view, Count>& tally() {
  static std::map<std::string_view, Count> counts;
  return counts;
}

void count(std::string_view operation, bool worked) {
  Count& entry = tally()[operation];
  ++(worked ? entry.worked : entry.failed);
}

std::string escaped(std::string_view input) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char c : input) {
    const auto byte = static_cast<std::uint8_t>(c);
    if (c >= ' ' && c <= '~' && c != '"' && c != '\\') {
      text += c;
    } else {
      text += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    }
  }
  return text;
}

std::string random_seed(std::uint8_t first, int length, std::uint64_t seed) {
  test::Random random(seed);
  std::string bytes(1, static_cast<char>(first));
  for (int i = 1; i < length; ++i) {
    bytes += static_cast<char>(random.next());
  }
  return bytes;
}

std::vector<std::string> split_words(std::string_view text) {
  std::vector<std::string> words;
  while (!text.empty()) {
    words.emplace_back(text.substr(0, text.find(' ')));
    text.remove_prefix(std::min(text.size(), words.back().size() + 1));
  }
  return words;
}

}  // namespace flexattn::fuzz
