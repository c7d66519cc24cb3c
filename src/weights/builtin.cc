// A call goes through x in passes of bounded size. Each stages its rows once for all threads, which
// then take items: some rows against one group of output features. An item goes through the group
// in chunks, and each chunk meets all the item's rows while it is in cache.
//
// An output is the sum, in order, of its chunks' sums, each of which is taken in order from zero.
// Chunks depend on the weight alone, so nothing else here can change a bit of the result.

#include "weights/builtin.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/blocks.h"
#include "core/memory.h"
#include "core/threads.h"
#include "cpu/engines/engine.h"
#include "weights/staged_rows.h"
#include "weights/strips.h"

namespace flexattn::weights {
namespace {

using cpu::kMostTileRows;
using cpu::kMostVectorRows;
using Kernels = cpu::LinearKernels;

// A chunk that is widened has room for this many blocks of f32.
constexpr std::int64_t kChunkBlocks = Kernels{}.chunk_blocks;
constexpr std::int64_t kLineWords = kCacheLine / sizeof(float);
// An item's totals then take 128 KB of L2.
constexpr std::int64_t kMostItemRows = 512;
// From here on, widening a chunk once costs less than widening it in every tile.
constexpr std::int64_t kLeastRowsToReuse = 20;
// Rows are not split between threads into fewer than this, as each part reads the whole group.
constexpr std::int64_t kLeastSplitRows = 24;
// Fewer products than this are not worth waking another thread.
constexpr std::int64_t kWorkerProducts = std::int64_t{1} << 18;

// Even tiles of that many rows are one of the two tallest, and have time to fetch a chunk.
static_assert(kLeastRowsToReuse >= std::int64_t{kMostVectorRows - 2} * (kMostVectorRows - 1));

alignas(kCacheLine) constexpr float kZeros[kMostTileRows * kBlock] = {};

// A pass stages at most 16 MB, unless a few rows are more than that.
std::int64_t most_pass_rows(std::int64_t in_features) {
  return std::clamp<std::int64_t>((1 << 22) / std::max<std::int64_t>(in_features, 1),
                                  kMostVectorRows, 2 * kMostItemRows);
}

// A matrix unit outruns L3, so its rows stay in L2 while the weight goes by.
std::int64_t pass_rows(const Kernels& kernels, std::int64_t in_features) {
  const std::int64_t most = most_pass_rows(in_features);
  const std::int64_t in_l2 = std::max<std::int64_t>(
      (1 << 19) / std::max<std::int64_t>(in_features, 1), 3 * std::int64_t{kMostTileRows});
  return kernels.in_bands() && most >= kMostTileRows
             ? round_down(std::min(most, in_l2), kMostTileRows)
             : most;
}

// `size` in `count` nearly equal parts, which begin at multiples of `grain`.
class Shares {
 public:
  Shares(std::int64_t size, std::int64_t count, std::int64_t grain)
      : size_(size),
        grain_(grain),
        least_(ceil_div(size, grain) / count),
        longer_(ceil_div(size, grain) % count) {}

  Span operator[](std::int64_t index) const { return {edge(index), edge(index + 1)}; }

 private:
  std::int64_t edge(std::int64_t index) const {
    return std::min((least_ * index + std::min(index, longer_)) * grain_, size_);
  }

  std::int64_t size_;
  std::int64_t grain_;
  std::int64_t least_;   // The grains of a part.
  std::int64_t longer_;  // The parts with one more.
};

// The workspace, for passes of up to `rows`.
class Scratch {
 public:
  Scratch(std::byte* base, std::int64_t rows, std::int64_t in_features, int threads)
      : totals_words_(std::min(rows, kMostItemRows) * kBlock),
        worker_words_(totals_words_ +
                      (rows >= kLeastRowsToReuse ? kChunkBlocks * kBlock * kBlock : 0)),
        row_marks_(1 + ceil_div(in_features, kBlock)) {
    Arena arena(base);
    const std::int64_t for_vectors =
        ceil_div(in_features, kBlock) * StagedRows::for_vectors(rows, DType::f32).block_step +
        kMostVectorRows * kBlock;
    const std::int64_t in_bands =
        StagedRows::in_bands(in_features).at(round_up(rows, cpu::kBandRows));
    x_ = arena.take<float>(std::max(for_vectors, in_bands));
    workers_ = arena.take<float>(threads * worker_words_);
    marks_ = arena.take<bool>(rows * row_marks_);
    bytes_ = arena.used();
  }

  std::size_t bytes() const { return bytes_; }
  float* x() const { return x_; }
  float* totals(int worker) const { return workers_ + worker * worker_words_; }
  float* widened(int worker) const { return totals(worker) + totals_words_; }
  // Whether a row of x has a NaN or an infinity, and if so, whether each of its blocks has.
  bool* marks(std::int64_t row) const { return marks_ + row * row_marks_; }

 private:
  std::int64_t totals_words_;
  std::int64_t worker_words_;
  std::int64_t row_marks_;
  float* x_;
  float* workers_;
  bool* marks_;
  std::size_t bytes_;
};

class Pass {
 public:
  Pass(const Description& description, const Strips& strips, const Kernels& kernels,
       const Product& product, const Scratch& scratch, Span rows)
      : description_(description),
        strips_(strips),
        product_(product),
        scratch_(scratch),
        kernels_(kernels),
        rows_(rows),
        skips_blocks_(strips.stored_elements() <
                      description.out_features * description.in_features),
        staged_(kernels.in_bands() ? StagedRows::in_bands(description.in_features)
                                   : StagedRows::for_vectors(rows.size(), kernels.x_dtype)) {}

  void run() {
    stage();
    // Reading a weight takes about as long as multiplying three more rows.
    const std::int64_t products =
        (strips_.stored_elements() + description_.out_features) * (rows_.size() + 3);
    const auto workers = std::clamp<std::int64_t>(products / kWorkerProducts, 1, product_.threads);
    // With few groups, the rows are split as well, so that the threads finish together.
    const std::int64_t wanted = workers > 1 ? ceil_div(4 * workers, strips_.groups()) : 1;
    row_parts_ = std::max(ceil_div(rows_.size(), kMostItemRows),
                          std::min(wanted, rows_.size() / kLeastSplitRows));
    std::array<std::int64_t, kMostNodes> room;
    const std::span ends = std::span(room).first(strips_.node_ends().size());
    std::ranges::transform(strips_.node_ends(), ends.begin(),
                           [&](std::int64_t groups) { return groups * row_parts_; });
    WorkQueues items(ends);
    parallel_for(product_.pool, product_.threads, std::min(workers, items.size()),
                 [&](std::int64_t, int worker) {
                   const cpu::HeldRegisters registers(kernels_.registers);
                   for (std::int64_t item = items.take(); item < items.size();) {
                     item = run_item(item, worker, items);
                   }
                 });
  }

 private:
  void stage() const {
    const std::int64_t inputs = description_.in_features;
    const std::int64_t each = ceil_div(1 << 16, std::max<std::int64_t>(inputs, 1));
    parallel_for(product_.pool, product_.threads, ceil_div(rows_.size(), each),
                 [&](std::int64_t item, int) {
                   const std::int64_t end = std::min((item + 1) * each, rows_.size());
                   for (std::int64_t row = item * each; row < end; ++row) {
                     stage_row(row);
                     if (skips_blocks_) {
                       mark_not_finite(row);
                     }
                   }
                 });
  }

  void stage_row(std::int64_t row) const {
    const std::int64_t inputs = description_.in_features;
    const Line from = product_.x.row(rows_.begin + row, 0);
    const StagedRows staged = staged_;  // A copy stays in registers.
    const bool copies = from.dtype == kernels_.x_dtype && from.stride == 1;
    const auto* source = static_cast<const std::byte*>(from.data);
    float* block = scratch_.x() + staged.at(row);
    for (std::int64_t first = 0; first < inputs; first += kBlock, block += staged.block_step) {
      float* to = block;
      for (std::int64_t at = first; at < std::min(first + kBlock, inputs);
           at += staged.piece, to += staged.band_rows * staged.piece_words) {
        const std::int64_t count = std::min(inputs - at, staged.piece);
        if (count < staged.piece) {
          std::fill_n(to, staged.piece_words, 0);
        } else if (copies) {
          // A whole piece is a few cache lines, which need no call.
          for (std::int64_t word = 0; word < staged.piece_words; word += kLineWords) {
            std::memcpy(to + word, source, kCacheLine);
            source += kCacheLine;
          }
          continue;
        }
        converters(description_.isa)
            .convert(product_.x.row(rows_.begin + row, at), {to, kernels_.x_dtype}, count);
      }
    }
  }

  void mark_not_finite(std::int64_t row) const {
    const std::int64_t inputs = description_.in_features;
    const auto is_not_finite = [&](Span columns) {
      return std::isnan(
          converters(description_.isa)
              .largest_magnitude(product_.x.row(rows_.begin + row, columns.begin), columns.size()));
    };
    bool* marks = scratch_.marks(row);
    marks[0] = is_not_finite({0, inputs});
    for (std::int64_t block = 0; marks[0] && block < ceil_div(inputs, kBlock); ++block) {
      marks[1 + block] = is_not_finite(block_span(block, inputs));
    }
  }

  // A NaN or an infinity times the zeros of a block that was left out is NaN.
  void add_skipped_products(std::int64_t row, std::int64_t group, float* sums) const {
    const bool* marks = scratch_.marks(row);
    if (!marks[0]) {
      return;
    }
    const auto stored = strips_.blocks(group, 0, strips_.stored_blocks(group)).columns;
    const auto multiplied =
        std::ranges::count_if(stored, [&](std::int32_t block) { return marks[1 + block]; });
    const std::span all(marks + 1, ceil_div(description_.in_features, kBlock));
    if (multiplied < std::ranges::count(all, true)) {
      std::fill_n(sums, kBlock, std::numeric_limits<float>::quiet_NaN());
    }
  }

  struct Item {
    std::int64_t group;
    std::int64_t row_part;
  };

  // A node's items go through all of its groups for each part of the rows.
  Item locate(std::int64_t item) const {
    const std::span<const std::int64_t> ends = strips_.node_ends();
    const auto end = std::ranges::upper_bound(ends, item / row_parts_);
    const Span groups{end == ends.begin() ? 0 : *(end - 1), *end};
    const std::int64_t own = item - groups.begin * row_parts_;
    return {groups.begin + own % groups.size(), own / groups.size()};
  }

  // Returns the worker's next item, which it claims in time to fetch that one's first chunk.
  std::int64_t run_item(std::int64_t item, int worker, WorkQueues& items) const {
    const auto [group, row_part] = locate(item);
    const Span rows = Shares(rows_.size(), row_parts_, kernels_.row_grain)[row_part];
    const Span features = block_span(group, description_.out_features);
    const std::int64_t blocks = strips_.stored_blocks(group);
    if (blocks == 0) {
      std::fill_n(scratch_.totals(worker), rows.size() * kBlock, 0);
      write(rows, features, scratch_.totals(worker));
      return items.take();
    }
    const std::int64_t chunk = kernels_.chunk_blocks;
    for (std::int64_t first = 0; first < blocks; first += chunk) {
      Step step{.rows = rows,
                .features = features,
                .chunk = strips_.blocks(group, first, chunk),
                .first = first == 0,
                .last = first + chunk >= blocks};
      if (step.last) {
        item = items.take();
        step.next = item < items.size() ? strips_.blocks(locate(item).group, 0, chunk)
                                        : strips_.blocks(group, 0, 0);
      } else {
        step.next = strips_.blocks(group, first + chunk, chunk);
      }
      run_step(step, worker);
    }
    return item;
  }

  // An item's rows against one chunk.
  struct Step {
    Span rows;
    Span features;
    Blocks chunk;
    Blocks next = {};
    bool first;
    bool last;
  };

  void run_step(const Step& step, int worker) const {
    const bool reuse = step.rows.size() >= kLeastRowsToReuse;
    cpu::LinearTile tile{.x_block_step = staged_.block_step,
                         .x_band_step = staged_.band_step,
                         .weight = step.chunk,
                         .features = step.features.size()};
    if (reuse && kernels_.widen != nullptr) {
      kernels_.widen(step.chunk, tile.features, scratch_.widened(worker));
      tile.widened = true;
      tile.weight.data = reinterpret_cast<const std::byte*>(scratch_.widened(worker));
      tile.weight.strip_bytes = bytes_of(kernels_.x_dtype, step.chunk.depth * kStrip);
    }

    // The tiles fetch the next chunk between them, at an even pace. A lone tile does better to stay
    // just ahead of itself.
    const std::int64_t tiles = ceil_div(step.rows.size(), kernels_.tile_rows);
    const std::int64_t portion = step.next.depth * strips_.row_bytes() / tiles;
    const std::int64_t fetches =
        step.chunk.depth / kQuad * kernels_.for_tile(kernels_.tile_rows, reuse).fetches;
    tile.ahead = tiles > 1 ? step.next.data : step.chunk.data + kLookAheadBytes;
    tile.ahead_strip_bytes = (tiles > 1 ? step.next : step.chunk).strip_bytes;
    tile.ahead_step = tiles > 1 ? portion / fetches : std::int64_t{kCacheLine};

    if (tiles == 1 && step.last && step.next.depth > 0) {
      fetch_start(step.next);
    }

    const Shares parts(step.rows.size(), tiles, kernels_.row_grain);
    for (std::int64_t index = 0; index < tiles; ++index) {
      const Span part = parts[index];
      tile.rows = part.size();
      tile.x = scratch_.x() + staged_.at(step.rows.begin + part.begin);
      tile.after = scratch_.totals(worker) + part.begin * kBlock;
      tile.before = step.first ? kZeros : tile.after;
      if (step.last) {
        fetch_outputs(part.shifted(step.rows.begin), step.features);
      }
      kernels_.for_tile(tile.rows, reuse).run(tile);
      if (step.last) {
        write(part.shifted(step.rows.begin), step.features, tile.after);
      }
      tile.ahead += tiles > 1 ? portion : 0;
    }
  }

  // What a lone tile will read before its own fetches get ahead of it.
  static void fetch_start(const Blocks& chunk) {
    for (std::int64_t at = 0; at < kLookAheadBytes; at += kCacheLine) {
      for (std::int64_t strip = 0; strip < kGroupStrips; ++strip) {
        prefetch<CacheLevel::l2>(chunk.data + strip * chunk.strip_bytes + at);
      }
    }
  }

  // The rows lie too far apart for the processor to foresee.
  void fetch_outputs(Span rows, Span features) const {
    for (const Matrix* matrix : {&product_.out, &product_.residual}) {
      if (!matrix->defined()) {
        continue;
      }
      const std::int64_t last = (features.size() - 1) * matrix->column_bytes();
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const auto* first =
            static_cast<const std::byte*>(matrix->row(rows_.begin + row, features.begin).data);
        prefetch(first);
        prefetch(first + last / 2);
        prefetch(first + last);
      }
    }
  }

  void write(Span rows, Span features, float* sums) const {
    for (std::int64_t row = rows.begin; skips_blocks_ && row < rows.end; ++row) {
      add_skipped_products(row, features.begin / kBlock, sums + (row - rows.begin) * kBlock);
    }
    finish(description_.isa, product_,
           {.rows = rows.shifted(rows_.begin),
            .columns = features,
            .sums = sums,
            .pitch = kBlock,
            .scales = strips_.scales()});
  }

  const Description& description_;
  const Strips& strips_;
  const Product& product_;
  const Scratch& scratch_;
  const Kernels& kernels_;
  Span rows_;
  bool skips_blocks_;
  StagedRows staged_;
  std::int64_t row_parts_ = 1;
};

class Builtin final : public Packed {
 public:
  explicit Builtin(const Source& source)
      : Packed({.out_features = source.out_features(),
                .in_features = source.in_features(),
                .dtype = source.dtype(),
                .provider = GemmProvider::builtin,
                .isa = source.isa()}),
        strips_(source) {}

  std::size_t bytes() const override { return strips_.bytes(); }

  std::int64_t skipped_elements() const override {
    return description().out_features * description().in_features - strips_.stored_elements();
  }

  void unpack(float* values) const override { strips_.unpack(values); }

  std::size_t workspace_bytes(std::int64_t rows, int threads) const override {
    return lay_out(nullptr, rows, threads).bytes();
  }

  void multiply(const Product& product, std::byte* workspace) const override {
    const Scratch scratch = lay_out(workspace, product.rows, product.threads);
    const cpu::Operands operands{.isa = description().isa,
                                 .queries = product.x.dtype(),
                                 .keys = description().dtype,
                                 .values = description().dtype};
    const Kernels& kernels = *cpu::choose(&cpu::Engine::linear, operands).kernels;
    const std::int64_t most = pass_rows(kernels, description().in_features);
    const std::int64_t passes = ceil_div(product.rows, most);
    const std::int64_t grain = most % kernels.row_grain == 0 ? kernels.row_grain : 1;
    for (std::int64_t pass = 0; pass < passes; ++pass) {
      Pass(description(), strips_, kernels, product, scratch,
           Shares(product.rows, passes, grain)[pass])
          .run();
    }
  }

 private:
  Scratch lay_out(std::byte* base, std::int64_t rows, int threads) const {
    const std::int64_t inputs = description().in_features;
    return {base, std::min(rows, most_pass_rows(inputs)), inputs, threads};
  }

  Strips strips_;
};

}  // namespace

std::shared_ptr<const Packed> pack_builtin(const Source& source) {
  return std::make_shared<Builtin>(source);
}

}  // namespace flexattn::weights
