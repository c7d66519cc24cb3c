// Times each engine's micro-kernels on one thread, on a tile that stays in the caches.

#include <benchmark/benchmark.h>

#include <memory>
#include <vector>

#include "bench/inputs.h"
#include "core/blocks.h"
#include "core/check.h"
#include "core/isa.h"
#include "cpu/engines/decoders.h"
#include "cpu/engines/provider.h"

namespace flexattn::cpu {
namespace {

constexpr std::int64_t kDim = 128;
constexpr int kDecodeRows = 8;
constexpr Span kKeys{0, kTileKeys};

// Unit normal rows, and room for whatever an engine makes of them.
class Tile {
 public:
  explicit Tile(const Operands& operands)
      : queries_(normal_rows(operands.queries)), stored_(normal_rows(operands.keys)) {
    mask.segment_list[mask.segment_count++] = kKeys;
  }

  TileRows queries() const { return list(queries_); }
  TileRows stored() const { return list(stored_); }

  float* room(std::int64_t floats = 1 << 16) {
    return buffers_.emplace_back(Tensor::zeros(DType::f32, {floats})).data_as<float>();
  }

  PanelPart whole_panel(const StagedTile& staged, const ScoreProduct& product,
                        const float* packed) {
    const auto vectors = static_cast<int>(product.panel_rows / product.vector_rows);
    return {staged, ahead, mask.segments(), vectors, packed, staged.scores, room()};
  }

  // The prefetcher has nothing to fetch.
  std::unique_ptr<FetchQueue> queue = std::make_unique<FetchQueue>();
  Prefetcher ahead{*queue, 1};
  TileMask mask{};

 private:
  static Tensor normal_rows(DType dtype) {
    return bench::normal_copies(DType::f32, 1, {kTileKeys, kDim}, 1, {}).to(dtype);
  }

  static TileRows list(const Tensor& tensor) {
    TileRows rows{.starts = {}, .scales = {}, .size = kDim, .stride = 1, .dtype = tensor.dtype()};
    rows.scales.fill(1);
    for (std::int64_t i = 0; i < std::ssize(rows.starts); ++i) {
      rows.starts[i] = static_cast<const std::byte*>(tensor.data()) +
                       bytes_of(rows.dtype, std::min(i, kTileKeys - 1) * kDim);
    }
    return rows;
  }

  Tensor queries_;
  Tensor stored_;
  std::vector<Tensor> buffers_;
};

template <class Body>
void time_product(benchmark::State& state, std::int64_t rows, const Body& body) {
  while (state.KeepRunning()) {
    body();
    benchmark::ClobberMemory();
  }
  state.counters["FLOP"] = {static_cast<double>(2 * rows * kTileKeys * kDim),
                            benchmark::Counter::kIsIterationInvariantRate};
}

enum class Job : std::uint8_t { prefill_scores, prefill_values, decode_scores, decode_values };

void time_prefill(benchmark::State& state, const Engine& engine, const Operands& operands,
                  Job job) {
  const ScoreProduct& scores = *engine.score_product(operands);
  const ValueProduct& values = *engine.value_product(operands);
  std::unique_ptr<Prepared> prepared;
  if (scores.prepare != nullptr) {
    scores.prepare(operands, prepared);
  }
  Tile tile(operands);
  const std::int64_t own = prepared != nullptr ? prepared->room_bytes() : 0;
  StagedTile staged({tile.room(), kDim / scores.depth + kMostLanes, tile.room(),
                     (kTileKeys / values.depth + 1) * kMostLanes, tile.room(),
                     reinterpret_cast<std::byte*>(tile.room(own + (1 << 16))), nullptr},
                    operands, prepared.get());
  staged.wants_copy = false;
  staged.seen = kKeys;
  staged.pairs = tile.mask.pairs();
  staged.key_rows = staged.value_rows = tile.stored();
  const HeldRegisters registers(scores.registers);
  float* queries = tile.room();
  scores.pack_queries(tile.queries().list({0, scores.panel_rows}), queries);
  scores.stage(staged);
  values.stage(staged);
  const PanelPart part = tile.whole_panel(staged, scores, queries);
  const auto multiply = [&] {
    if (scores.start != nullptr) {
      scores.start(part);
    }
    scores.finish(part, kKeys, {});
  };
  if (job == Job::prefill_scores) {
    return time_product(state, scores.panel_rows, multiply);
  }
  multiply();
  const std::vector<float> ones(kMostPanelRows, 1);
  values.weigh(part, {ones.data(), 0.01F, Exponential::coarse, tile.room(), tile.room()});
  time_product(state, scores.panel_rows, [&] { values.add(part, ones.data(), 0); });
}

// Both products, and the softmax between them.
void time_bytes(benchmark::State& state, const Engine& engine, const Operands& operands,
                Job /*job*/) {
  const ScoreProduct& usual = *choose(&Engine::score_product, operands).kernels;
  const ByteProducts& bytes = *engine.byte_products(operands, usual.panel_rows);
  Tile tile(operands);
  auto* room = reinterpret_cast<std::byte*>(tile.room(bytes.room_bytes(operands)));
  StagedTile staged({nullptr, 0, nullptr, 0, tile.room(), nullptr, room}, operands, nullptr);
  staged.seen = kKeys;
  staged.key_rows = staged.value_rows = tile.stored();
  float* queries = tile.room();
  bytes.pack_queries(tile.queries().list({0, usual.panel_rows}), staged, queries);
  bytes.stage(staged);
  const PanelPart part = tile.whole_panel(staged, usual, queries);
  const std::vector<float> ones(kMostPanelRows, 1);
  const Weighing weighing{ones.data(), 0.01F, Exponential::coarse, tile.room(), tile.room()};
  time_product(state, 2 * usual.panel_rows, [&] {
    bytes.step.start(part);
    bytes.step.finish(part, kKeys, {});
    bytes.step.weigh(part, weighing);
    bytes.step.add(part, ones.data(), 0);
  });
}

void time_decode(benchmark::State& state, const Engine& engine, const Operands& operands, Job job) {
  const KeyDecoder& keys = *engine.key_decoder(operands, kDecodeRows);
  const ValueDecoder& values = *engine.value_decoder(operands, kDecodeRows);
  Tile tile(operands);
  const TileRows stored = tile.stored();
  const DecodePart part{stored,      tile.mask,   kKeys,     kDecodeRows,
                        tile.room(), tile.room(), tile.ahead};
  const HeldRegisters registers(keys.traits.registers);
  float* queries = tile.room();
  float* units = tile.room();
  keys.pack_queries(tile.queries().list({0, kDecodeRows}), queries, units);
  if (job == Job::decode_scores) {
    return time_product(state, kDecodeRows, [&] { keys.multiply(part, queries, units); });
  }
  keys.multiply(part, queries, units);
  values.weigh(part, {tile.room(), 0.01F, Exponential::coarse, tile.room(), tile.room()},
               values.unit);
  float* totals = tile.room();
  time_product(state, kDecodeRows, [&] { values.add(part, totals); });
}

void add_benchmarks(const Engine& engine, const Operands& operands) {
  const auto add = [&](const char* name, Job job, auto* time) {
    benchmark::RegisterBenchmark(
        concat(operands.isa, "/", engine.name, "/", name, "/", operands.keys).c_str(),
        [&engine, operands, job, time](benchmark::State& state) {
          time(state, engine, operands, job);
        });
  };
  if (engine.score_product != nullptr && engine.score_product(operands) != nullptr) {
    add("prefill_scores", Job::prefill_scores, time_prefill);
    add("prefill_values", Job::prefill_values, time_prefill);
  }
  if (engine.byte_products != nullptr) {
    add("prefill_step", Job::prefill_scores, time_bytes);
  }
  if (engine.key_decoder != nullptr && engine.key_decoder(operands, kDecodeRows) != nullptr) {
    add("decode_scores", Job::decode_scores, time_decode);
    add("decode_values", Job::decode_values, time_decode);
  }
}

}  // namespace
}  // namespace flexattn::cpu

int main(int argc, char** argv) {
  using flexattn::DType;
  namespace cpu = flexattn::cpu;
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) {
    return 2;
  }
  for (const flexattn::Isa isa : cpu::usable_isas()) {
    for (const cpu::Engine* engine : cpu::engines(isa)) {
      for (const DType stored : {DType::f32, DType::bf16, DType::f16, DType::i8, DType::fp8_e4m3,
                                 DType::q8_0, DType::q4_0}) {
        // Each engine gets what it must be asked for.
        const bool on_bytes = engine->byte_products != nullptr;
        const cpu::Operands operands{.isa = isa,
                                     .provider = on_bytes
                                                     ? flexattn::GemmProvider::builtin
                                                     : std::ranges::max(cpu::usable_providers()),
                                     .queries = DType::bf16,
                                     .keys = stored,
                                     .values = stored,
                                     .qk_dim = cpu::kDim,
                                     .v_dim = cpu::kDim,
                                     .may_use_bytes = on_bytes};
        if (cpu::reason_to_decline(*engine, operands) == nullptr) {
          cpu::add_benchmarks(*engine, operands);
        }
      }
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
