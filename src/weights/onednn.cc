// A weight is cut into panels of output features, and each panel into chunks of input features.
// Every product is of a fixed number of rows, padded with zeros: oneDNN orders its
// sums by the shape, so a row's bits would otherwise depend on how many came with it.

#include "weights/onednn.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <vector>

#include "core/isa.h"
#include "core/memory.h"
#include "core/threads.h"
#include "cpu/engines/onednn_matmul.h"
#include "weights/allocation.h"

namespace flexattn::weights {
namespace {

using cpu::onednn::Layout;
using cpu::onednn::Matmul;

// The rows of one product. Two AMX tiles for bf16; for f32, whole micro-kernels of 4, 6 or 8 rows,
// so that no row falls to the code for an edge.
constexpr std::int64_t tile_rows(DType dtype) { return dtype == DType::bf16 ? 32 : 24; }

// Rows are staged this many at a time: whole tiles of either kind, which at 4096 bf16 features stay
// in the 2 MB L2 of a CPU with AMX.
constexpr std::int64_t kSlabRows = 192;

// The last panel and the last chunk are padded to whole AMX tiles.
constexpr std::int64_t kWidthStep = 16;
constexpr std::int64_t kDepthStep = 32;

// One float32 sum takes at most this many input features, which bounds its error.
constexpr std::int64_t kChain = 256;

// AMX rounds its running sum once in 32 features, so its chunks can be deep enough to be worth a
// call. An odd multiple spreads the rows of x over more of the cache's sets.
constexpr std::int64_t kChunkDepthOnAmx = 9 * kChain;

std::int64_t bytes_of(DType dtype) { return static_cast<std::int64_t>(size_of(dtype)); }

// Takes operands of `dtype` as they are. Null if oneDNN has no kernel for them, or would pad them.
std::shared_ptr<const Matmul> find_native(DType dtype, Isa isa, std::int64_t width,
                                          std::int64_t depth) {
  if (dtype != DType::f32 && (dtype != DType::bf16 || !cpu::multiplies_bf16(isa))) {
    return nullptr;
  }
  auto matmul = Matmul::find({tile_rows(dtype), width, depth, dtype, Layout::preferred});
  return matmul != nullptr && matmul->b_bytes() == width * depth * bytes_of(dtype) ? matmul
                                                                                   : nullptr;
}

// to[i * pitch] = from[i], for elements of kBytes.
template <std::size_t kBytes>
void scatter(const std::byte* from, std::int64_t count, std::byte* to, std::int64_t pitch) {
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(to + i * pitch * kBytes, from + i * kBytes, kBytes);
  }
}

class OnednnWeight final : public Packed {
 public:
  explicit OnednnWeight(const Source& source)
      : Packed({source.out_features(), source.in_features(), source.dtype(), GemmProvider::onednn,
                source.isa()}),
        scales_(source.scales().begin(), source.scales().end()) {
    cut();
    data_ = allocate_packed(packed_bytes());
    cpu::onednn::check_room_to_run(source.threads());
    parallel_for(source.pool(), source.threads(), padded_depth_ > 0 ? panels() : 0,
                 [&](std::int64_t panel, int /*worker*/) { pack(source, panel); });
  }

  std::size_t bytes() const override { return packed_bytes() + scales_.size() * sizeof(float); }
  std::int64_t skipped_elements() const override { return 0; }

  void unpack(float* values) const override {
    const std::int64_t in_features = description().in_features;
    std::vector<float> spare(chunk_depth_ * full_.width);
    cpu::onednn::check_room_to_run(1);
    // One thread, in the floating-point mode of the products.
    parallel_for(nullptr, 1, panels(), [&](std::int64_t panel, int /*worker*/) {
      const Span features = features_of(panel);
      const Form& form = form_of(panel);
      for (const Chunk& chunk : form.chunks) {
        const float* rows = as_floats(panel, chunk, spare.data());
        for (std::int64_t n = features.begin; n < features.end; ++n) {
          for (std::int64_t k = 0; k < chunk.columns.size(); ++k) {
            const float value = rows[k * form.width + n - features.begin];
            values[n * in_features + chunk.columns.begin + k] =
                scales_.empty() ? value : value * scales_[n];
          }
        }
      }
    });
  }

  std::size_t workspace_bytes(std::int64_t rows, int threads) const override {
    Arena arena;
    lay_out_shared(arena, rows, threads);
    return arena.used();
  }

  void multiply(const Product& product, std::byte* workspace) const override {
    cpu::onednn::check_room_to_run(product.threads);
    Arena arena(workspace);
    const Shared shared = lay_out_shared(arena, product.rows, product.threads);
    const DType operands =
        takes_bf16_ && product.x.dtype() == DType::bf16 ? DType::bf16 : DType::f32;
    for (std::int64_t row = 0; row < product.rows; row += kSlabRows) {
      const Slab slab{{row, std::min(row + kSlabRows, product.rows)},
                      operands,
                      operands == DType::bf16 ? chunk_depth_ : kChain,
                      shared.staged};
      const std::int64_t tiles = ceil_div(slab.rows.size(), tile_rows(operands));
      // All of the slab is staged before any of it is written, as `out` may be x.
      parallel_for(product.pool, product.threads, tiles,
                   [&](std::int64_t tile, int /*worker*/) { stage(product.x, slab, tile); });
      // Threads share a panel only if there are too few panels.
      const std::int64_t share = ceil_div(tiles, ceil_div(product.threads, panels()));
      const std::int64_t shares = ceil_div(tiles, share);
      parallel_for(product.pool, product.threads, panels() * shares,
                   [&](std::int64_t item, int worker) {
                     Arena own(shared.threads + worker * shared.thread_bytes);
                     const std::int64_t first = item % shares * share;
                     multiply_panel(product, slab, {first, std::min(first + share, tiles)},
                                    item / shares, lay_out_thread(own));
                   });
    }
  }

 private:
  struct Chunk {
    Span columns;
    std::int64_t depth;                    // With its padding.
    std::shared_ptr<const Matmul> native;  // If set, the chunk is in its layout. Else it is [k][n].
  };

  // What the panels of one width share.
  struct Form {
    std::int64_t width = 0;
    std::vector<Chunk> chunks;
    std::shared_ptr<const Matmul> plain;  // For kChain features of f32 [k][n].
    std::shared_ptr<const Matmul> last_plain;
  };

  // Rows of x, staged tile by tile and within that step by step, each [tile_rows][its depth].
  struct Slab {
    Span rows;
    DType dtype;
    std::int64_t step;  // The most input features of one product.
    std::byte* staged;
  };

  struct Shared {
    std::byte* staged;
    std::byte* threads;
    std::int64_t thread_bytes;
  };

  struct Scratch {
    float* sums;
    float* term;
    float* widened;
    std::byte* scratchpad;
  };

  void cut() {
    const Description& weight = description();
    const bool amx =
        weight.dtype == DType::bf16 && cpu::multiplies_bf16(weight.isa) && cpu::onednn::has_amx();
    padded_depth_ = round_up(weight.in_features, kDepthStep);
    chunk_depth_ = std::min(amx ? kChunkDepthOnAmx : kChain, padded_depth_);
    // oneDNN's blocks are 16, 32 or 64 wide on AVX-512, and may be 24 wide on AVX2.
    const auto fits = [&](std::int64_t width) {
      return chunk_depth_ > 0 && find_native(weight.dtype, weight.isa, width, chunk_depth_);
    };
    takes_bf16_ = weight.dtype == DType::bf16;
    full_ = make_form(!fits(64) && fits(48) ? 48 : 64);
    const std::int64_t left = weight.out_features % full_.width;
    last_ = left > 0 ? make_form(round_up(left, kWidthStep)) : full_;
  }

  Form make_form(std::int64_t width) {
    const Description& weight = description();
    const auto kept = [&](std::shared_ptr<const Matmul> matmul) {
      scratchpad_bytes_ = std::max(scratchpad_bytes_, matmul ? matmul->scratch_bytes() : 0);
      return matmul;
    };
    Form form;
    form.width = width;
    for (std::int64_t column = 0; column < padded_depth_; column += chunk_depth_) {
      const std::int64_t depth = std::min(chunk_depth_, padded_depth_ - column);
      form.chunks.push_back({{column, std::min(column + depth, weight.in_features)},
                             depth,
                             kept(find_native(weight.dtype, weight.isa, width, depth))});
      takes_bf16_ = takes_bf16_ && form.chunks.back().native != nullptr;
    }
    form.plain = kept(Matmul::find({tile_rows(DType::f32), width, kChain}));
    if (const std::int64_t left = padded_depth_ % kChain; left > 0) {
      form.last_plain = kept(Matmul::find({tile_rows(DType::f32), width, left}));
    }
    return form;
  }

  std::int64_t panels() const { return ceil_div(description().out_features, full_.width); }
  const Form& form_of(std::int64_t panel) const { return panel + 1 < panels() ? full_ : last_; }
  Span features_of(std::int64_t panel) const {
    return {panel * full_.width, std::min((panel + 1) * full_.width, description().out_features)};
  }
  std::size_t packed_bytes() const {
    return round_up(description().out_features, kWidthStep) * padded_depth_ *
           bytes_of(description().dtype);
  }
  std::byte* stored(std::int64_t panel, const Chunk& chunk) const {
    return data_.get() +
           (panel * full_.width * padded_depth_ + chunk.columns.begin * form_of(panel).width) *
               bytes_of(description().dtype);
  }
  std::byte* staged(const Slab& slab, std::int64_t tile, std::int64_t column) const {
    return slab.staged +
           (tile * padded_depth_ + column) * tile_rows(slab.dtype) * bytes_of(slab.dtype);
  }

  void pack(const Source& source, std::int64_t panel) {
    const std::int64_t element = bytes_of(source.dtype());
    const auto put = element == 4 ? scatter<4> : element == 2 ? scatter<2> : scatter<1>;
    const Span features = features_of(panel);
    std::vector<std::byte> line(chunk_depth_ * element);
    std::vector<std::byte> plain;
    const Form& form = form_of(panel);
    for (const Chunk& chunk : form.chunks) {
      plain.assign(chunk.native ? chunk.depth * form.width * element : 0, std::byte{0});
      std::byte* rows = chunk.native ? plain.data() : stored(panel, chunk);
      for (std::int64_t n = features.begin; n < features.end; ++n) {
        source.read(n, chunk.columns, line.data());
        put(line.data(), chunk.columns.size(), rows + (n - features.begin) * element, form.width);
      }
      if (chunk.native) {
        chunk.native->pack(rows, stored(panel, chunk));
      }
    }
  }

  // The chunk as f32 [k][n], without its scales: in place if it is that already.
  const float* as_floats(std::int64_t panel, const Chunk& chunk, float* spare) const {
    const Description& weight = description();
    if (chunk.native) {
      chunk.native->widen(stored(panel, chunk), spare);
    } else if (weight.dtype == DType::f32) {
      return reinterpret_cast<const float*>(stored(panel, chunk));
    } else {
      converters(weight.isa)
          .convert({stored(panel, chunk), weight.dtype}, {spare, DType::f32},
                   chunk.depth * form_of(panel).width);
    }
    return spare;
  }

  Scratch lay_out_thread(Arena& arena) const {
    return {arena.take<float>(kSlabRows * full_.width),
            arena.take<float>(tile_rows(DType::bf16) * full_.width),
            arena.take<float>(description().dtype == DType::f32 ? 0 : chunk_depth_ * full_.width),
            arena.take<std::byte>(scratchpad_bytes_)};
  }

  // Room for the rows in f32 tiles is enough for bf16 tiles too.
  Shared lay_out_shared(Arena& arena, std::int64_t rows, int threads) const {
    Arena one_thread;
    lay_out_thread(one_thread);
    const auto thread_bytes = static_cast<std::int64_t>(one_thread.used());
    const std::int64_t staged_rows = round_up(std::min(rows, kSlabRows), tile_rows(DType::f32));
    return {arena.take<std::byte>(staged_rows * padded_depth_ * bytes_of(DType::f32)),
            arena.take<std::byte>(threads * thread_bytes), thread_bytes};
  }

  void stage(const Matrix& x, const Slab& slab, std::int64_t tile) const {
    const std::int64_t element = bytes_of(slab.dtype);
    const std::int64_t first = slab.rows.begin + tile * tile_rows(slab.dtype);
    for (std::int64_t column = 0; column < padded_depth_; column += slab.step) {
      const std::int64_t depth = std::min(slab.step, padded_depth_ - column);
      const std::int64_t present = std::min(slab.step, description().in_features - column);
      std::byte* to = staged(slab, tile, column);
      for (std::int64_t row = first; row < first + tile_rows(slab.dtype); ++row) {
        const std::int64_t count = row < slab.rows.end ? present : 0;
        if (count > 0) {
          converters(description().isa).convert(x.row(row, column), {to, slab.dtype}, count);
        }
        std::memset(to + count * element, 0, (depth - count) * element);
        to += depth * element;
      }
    }
  }

  void multiply_panel(const Product& product, const Slab& slab, Span tiles, std::int64_t panel,
                      const Scratch& scratch) const {
    const std::int64_t height = tile_rows(slab.dtype);
    const Form& form = form_of(panel);
    const std::int64_t tile_sums = height * form.width;
    if (form.chunks.empty()) {
      std::fill_n(scratch.sums, tiles.size() * tile_sums, 0.0F);
    }
    const auto add_step = [&](const Matmul& matmul, std::int64_t column, const void* b) {
      for (std::int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        float* sums = scratch.sums + (tile - tiles.begin) * tile_sums;
        matmul.run(staged(slab, tile, column), b, column == 0 ? sums : scratch.term,
                   scratch.scratchpad);
        if (column > 0) {
          std::transform(sums, sums + tile_sums, scratch.term, sums, std::plus());
        }
      }
    };
    for (const Chunk& chunk : form.chunks) {
      if (chunk.native && slab.dtype == description().dtype) {
        add_step(*chunk.native, chunk.columns.begin, stored(panel, chunk));
        continue;
      }
      const float* rows = as_floats(panel, chunk, scratch.widened);
      for (std::int64_t k = 0; k < chunk.depth; k += kChain) {
        add_step(k + kChain <= chunk.depth ? *form.plain : *form.last_plain,
                 chunk.columns.begin + k, rows + k * form.width);
      }
    }
    const Span rows = Span{tiles.begin * height, tiles.end * height}.shifted(slab.rows.begin);
    finish(description().isa, product,
           {rows.intersect(slab.rows), features_of(panel), scratch.sums, form.width,
            scales_.empty() ? nullptr : scales_.data()});
  }

  std::vector<float> scales_;
  std::int64_t padded_depth_ = 0;
  std::int64_t chunk_depth_ = 0;  // Of all but the last.
  bool takes_bf16_ = false;       // Whether rows of bf16 are multiplied without widening.
  Form full_;
  Form last_;
  std::int64_t scratchpad_bytes_ = 0;
  std::shared_ptr<std::byte> data_;
};

}  // namespace

std::shared_ptr<const Packed> pack_for_onednn(const Source& source) {
  return std::make_shared<OnednnWeight>(source);
}

}  // namespace flexattn::weights
