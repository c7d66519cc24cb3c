#include <array>
#include <cstddef>

#include "core/fork.h"
#include "core/isa.h"
#include "cpu/engines/engine.h"

namespace flexattn::cpu {
namespace {

struct Entry {
  EngineOf* engine;
  Isa least;  // It runs on this and on the sets that extend it. `portable` stands for all.
};

// Best first. A line here gives an engine its dispatch, its tests and its benchmark.
constexpr auto kRegistry = std::to_array<Entry>({
    {onednn_bf16_engine, Isa::avx512_bf16},
    {onednn_f32_engine, Isa::portable},
    {bytes_engine, Isa::avx512_vnni},
    {bytes_engine, Isa::avx2},
    {bytes_engine, Isa::neon_dot},
    {amx_engine, Isa::amx},
    {vnni_engine, Isa::avx512_vnni},
    {integer_engine, Isa::avx512},
    {integer_engine, Isa::avx2},
    {bf16_engine, Isa::avx512_bf16},
    {bfmmla_engine, Isa::neon_bf16},
    {sdot_engine, Isa::neon_dot},
    {f32_engine, Isa::portable},
});

struct List {
  std::array<const Engine*, kRegistry.size()> engines{};
  std::size_t count = 0;
};

std::array<List, kIsaCount> make_lists() {
  std::array<List, kIsaCount> lists;
  for (std::size_t index = 0; index < lists.size(); ++index) {
    const auto isa = static_cast<Isa>(index);
    for (const Entry& entry : kRegistry) {
      if (entry.least == Isa::portable || extends(isa, entry.least)) {
        lists[index].engines[lists[index].count++] = entry.engine(isa);
      }
    }
  }
  return lists;
}

}  // namespace

std::span<const Engine* const> engines(Isa isa) {
  const List& list = made_once([] { return make_lists(); })[static_cast<std::size_t>(isa)];
  return {list.engines.data(), list.count};
}

}  // namespace flexattn::cpu
