// A hash of memory that is about as fast as reading it, for noticing that it has been written to.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "python/bindings.h"

namespace flexattn::python {
namespace {

// It is one to one in each operand, so a change of a single word always shows.
std::uint64_t mixed(std::uint64_t state, std::uint64_t word) {
  return std::rotl((state ^ word) * 0x9E3779B97F4A7C15, 29);
}

std::uint64_t digest(std::span<const std::byte> bytes) {
  using Words = std::array<std::uint64_t, 8>;
  Words states = {};
  const auto take = [&](std::size_t size) {
    Words words = {};
    std::memcpy(words.data(), bytes.data(), size);
    std::ranges::transform(states, words, states.begin(), mixed);
    bytes = bytes.subspan(size);
  };
  while (bytes.size() >= sizeof(Words)) {
    take(sizeof(Words));
  }
  if (!bytes.empty()) {
    take(bytes.size());
  }
  std::uint64_t all = 0;
  for (const std::uint64_t state : states) {
    all = mixed(all, state);
  }
  return all;
}

}  // namespace

void bind_digest(nb::module_& module) {
  module.def("digest", [](nb::handle array) {
    const Tensor tensor = to_tensor(array, "bytes");
    const std::span<const std::byte> bytes = bytes_of(tensor, "bytes");
    const WithoutGil released;
    return digest(bytes);
  });
}

}  // namespace flexattn::python
