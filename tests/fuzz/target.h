#pragma once

// What a fuzz target is, to both drivers: libfuzzer.cc and seeded.cc.

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace flexattn::fuzz {

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
  std::vector<std::string> seeds;
  std::vector<std::string> words;  // For a mutation to insert.
};

Target parser_target();
Target safetensors_target();
Target capi_target();
// The path of a safetensors file that holds an i8 weight "c", and its "c.scales".
const std::string& weights_file();
// Reports a finding if there is no such target.
Target find_target(std::string_view name);

// Prints the finding and aborts, as a sanitizer does.
[[noreturn]] void report(std::string_view what, std::string_view detail = {});
inline void expect(bool ok, std::string_view what, std::string_view detail = {}) {
  if (!ok) {
    report(what, detail);
  }
}
// A message must be valid UTF-8 without control characters, whatever the input held.
void expect_readable(std::string_view message);

// How often each operation worked and failed, which shows whether inputs get past the checks.
struct Count {
  std::int64_t worked = 0;
  std::int64_t failed = 0;
};
std::map<std::string_view, Count>& tally();
// `operation` is a literal.
void count(std::string_view operation, bool worked);

// Bytes of the input as hexadecimal escapes, where they are not plain text.
std::string escaped(std::string_view input);
// Seeds for a target that decodes its input: `first`, then seeded random bytes.
std::string random_seed(std::uint8_t first, int length, std::uint64_t seed);
std::vector<std::string> split_words(std::string_view text);

// Decodes choices from an input. Past its end, each is the first one.
class Choices {
 public:
  explicit Choices(std::string_view input) : rest_(input) {}

  bool empty() const { return rest_.empty(); }

  std::uint8_t byte() {
    if (rest_.empty()) {
      return 0;
    }
    const char first = rest_.front();
    rest_.remove_prefix(1);
    return static_cast<std::uint8_t>(first);
  }
  // Both ends included, at most 255 apart.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + byte() % (high - low + 1);
  }
  bool one_in(int n) { return byte() % n == n - 1; }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[byte() % choices.size()];
  }

 private:
  std::string_view rest_;
};

}  // namespace flexattn::fuzz
