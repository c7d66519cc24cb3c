#include "mpi/checks.h"

#include <algorithm>

#include "core/access.h"
#include "core/math.h"
#include "core/operands.h"
#include "core/scalar.h"
#include "mask/block_mask_data.h"
#include "mpi/hash.h"
#include "mpi/masks.h"

namespace flexattn::mpi {
namespace {

constexpr std::int64_t kMaxRanges = std::int64_t{1} << 24;
constexpr std::int64_t kMostExpanded = std::int64_t{1} << 16;
constexpr std::size_t kShownText = 200;

// `attention` never sees the caller's outputs or sinks: they are used once all ranks have
// succeeded.
void check_results(const Call& call) {
  const auto& [q, kv, out, options] = call;
  const Dims rows(std::span(q.sizes().begin(), q.sizes().end() - 1));
  Dims sizes = rows;
  sizes.push_back(kv.v.size(-1));
  const auto check = [](Named named, const Dims& wanted) {
    check_sizes(named, wanted);
    check_on_host(named);
    // Even an empty one is copied to, when it is too late to fail.
    require(named.tensor.writable(), named.name, " is a view of const memory");
  };
  check({"out", out}, sizes);
  require(out.dtype() == DType::f32 || out.dtype() == q.dtype(), "out must be f32 or q's ",
          q.dtype(), ", but is ", out.dtype());
  const Named lse{"lse", options.lse};
  const Named max_scores{"max_scores", options.max_scores};
  for (const auto& [name, tensor] : {lse, max_scores}) {
    if (tensor.defined()) {
      check({name, tensor}, rows);
      require(tensor.dtype() == DType::f32, name, " must be f32, but is ", tensor.dtype());
    }
  }
  if (options.sinks.defined()) {
    check_floats({"sinks", options.sinks}, {q.size(1)});
  }
  check_outputs({{"out", out}, lse, max_scores}, {{"q", q},
                                                  {"k", kv.k},
                                                  {"v", kv.v},
                                                  {"k_scales", kv.k_scales},
                                                  {"v_scales", kv.v_scales},
                                                  {"sinks", options.sinks}});
}

std::uint64_t hash_values(Tensor tensor) {
  // A broadcast that is too large to spell out counts once.
  for (int dim = 0; dim < tensor.rank() && tensor.numel() > kMostExpanded; ++dim) {
    tensor = tensor.stride(dim) == 0 ? tensor.slice(dim, 0, 1) : tensor;
  }
  const Tensor dense = tensor.is_contiguous() ? tensor : tensor.to(tensor.dtype());
  return hash_bytes({static_cast<const char*>(dense.data()),
                     static_cast<std::size_t>(dense.numel()) * size_of(dense.dtype())});
}

template <class Mod>
void sign_mod(std::string_view name, const Mod& mod, const std::vector<Captured>& tables,
              Signature& signature) {
  if (!mod.defined()) {
    signature.add(name, "unset");
    return;
  }
  const std::string text = to_string(mod);
  signature.add(name, text.substr(0, kShownText), " (hash ", hash_bytes(text), ")");
  std::uint64_t hash = 0;
  for (const Captured& table : tables) {
    const Tensor& values = table.values();
    check_on_host({table.name(), values});
    hash = hash_next(hash, hash_bytes(concat(values.dtype(), values.sizes())));
    hash = hash_next(hash, hash_values(values));
  }
  signature.add(concat("the hash of the tables of ", name), hash);
}

void sign_block_mask(const BlockMask& mask, Signature& signature) {
  if (!mask.defined()) {
    signature.add("block_mask", "unset");
    return;
  }
  const mask::BlockMaskData& data = *detail::Access::data(mask);
  signature.add("block_mask", data.q_len, " x ", data.kv_len, " in blocks of ", data.q_block, " x ",
                data.kv_block, ", with ", data.rows->runs(), " runs");
  std::uint64_t hash = 0;
  for (std::int64_t row = 0; row < data.rows->rows(); ++row) {
    for (const mask::Run& run : data.rows->row(row)) {
      hash = hash_next(hash_next(hash + row, run.begin), 2 * std::int64_t{run.end} + run.full);
    }
  }
  signature.add("the hash of block_mask's blocks", hash);
  sign_mod("block_mask's mod", data.mod, snapshot_tables(mask), signature);
}

}  // namespace

void sign_values(std::string_view name, const Tensor& tensor, Signature& signature) {
  if (!tensor.defined()) {
    signature.add(name, "unset");
    return;
  }
  check_on_host({name, tensor});
  signature.add(name, tensor.sizes(), " with the hash ", hash_values(tensor.to(DType::f64)));
}

void check_and_sign(const Call& call, Signature& signature) {
  const auto& [q, kv, out, options] = call;
  check_on_host({"q", q});
  check_results(call);
  require(!options.kv_rows.defined(), "sharded keys cannot be picked with kv_rows");
  require(!options.selected.defined(), "sharded keys cannot be selected");
  require(options.dropout == 0, "sharded keys do not go with dropout");
  require(q.dtype() != DType::f64, "ranks exchange f32, so q cannot be f64");
  require(!options.kv_offset, "the ranges give the keys' positions: leave kv_offset unset");
  require(!options.mask_mod.defined() || !options.block_mask.defined(),
          "give mask_mod or block_mask, not both: combine the mods with & instead");
  signature.add("q's dtype", q.dtype());
  signature.add("k's dtype", kv.k.dtype());
  signature.add("v's dtype", kv.v.dtype());
  signature.add("products", options.products);
  signature.add("out's dtype", out.dtype());
  signature.add("heads", q.size(1));
  signature.add("kv_heads", kv.k.size(1));
  signature.add("qk_dim", q.size(-1));
  signature.add("v_dim", kv.v.size(-1));
  signature.add("scale", options.scale ? concat(*options.scale) : "unset");
  signature.add("head_offset", options.head_offset.value_or(0));
  sign_values("sinks", options.sinks, signature);
  sign_values("kv_lens", options.kv_lens, signature);
  const auto sign = [&](std::string_view name, const auto& mod) {
    sign_mod(name, mod, mod.defined() ? mod.captures() : std::vector<Captured>(), signature);
  };
  sign("score_mod", options.score_mod);
  sign("mask_mod", options.mask_mod);
  sign_block_mask(options.block_mask, signature);
}

void check_and_sign_dense(const Call& call, Signature& signature) {
  const auto& [q, kv, out, options] = call;
  for (const Named& named : {Named{"k", kv.k}, Named{"v", kv.v}}) {
    require(!named.tensor.defined() || named.tensor.dtype() == q.dtype(), "sharded dense ",
            named.name, " must be q's ", q.dtype(), ", but is ", named.tensor.dtype());
  }
  // The whole tensors are only planned, and a run on none of their rows checks the options.
  const Plan shapes(q, kv.k, kv.v, {.execution = options.execution});
  signature.add("batch", q.size(0));
  check_and_sign(call, signature);
  AttentionOptions rest = options;
  rest.q_offset = options.q_offset.value_or(0);
  rest.kv_lens = rest.lse = rest.max_scores = {};
  attention(q.slice(2, 0, 0), kv.k.slice(2, 0, 0), kv.v.slice(2, 0, 0), out.slice(2, 0, 0), rest);
  if (options.kv_lens.defined()) {
    for (const std::int64_t length : integers("kv_lens", options.kv_lens, q.size(0))) {
      require(length >= 0, "an entry of kv_lens is negative: ", length);
    }
  }
}

std::vector<std::int64_t> integers(std::string_view name, const Tensor& tensor,
                                   std::int64_t count) {
  check_sizes({name, tensor}, {count});
  check_on_host({name, tensor});
  require(is_integer(tensor.dtype()), name, " must hold integers, not ", tensor.dtype());
  std::vector<std::int64_t> values(count);
  Tensor(values).copy_from(tensor);
  return values;
}

void check_ranges(std::string_view name, const Ranges& ranges, std::int64_t rows) {
  if (std::ssize(ranges) > kMaxRanges) {
    fail(ErrorCode::limit_exceeded, name, " have ", ranges.size(), " ranges, past the limit of ",
         kMaxRanges);
  }
  std::int64_t total = 0;
  for (const Range& range : ranges) {
    require(range.begin >= 0 && range.begin <= range.end, name, " have the range [", range.begin,
            ", ", range.end, "), which is negative or runs backwards");
    total += std::min(range.end - range.begin, kMaxPosition + 1);
    if (range.end > kMaxPosition || total > kMaxPosition) {
      fail(ErrorCode::limit_exceeded, name, " reach ", std::max(range.end, total),
           ", past the limit of ", kMaxPosition);
    }
  }
  require(total == rows, "the ranges of ", name, " hold ", total, " positions, but there are ",
          rows, " of them on this rank");
}

void check_disjoint(std::string_view name, const std::vector<Ranges>& by_rank, bool gapless) {
  struct Held {
    Range range;
    std::size_t rank = 0;
  };
  std::vector<Held> all;
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    for (const Range& range : by_rank[rank]) {
      if (range.begin < range.end) {
        all.push_back({range, rank});
      }
    }
  }
  std::sort(all.begin(), all.end(),
            [](const Held& a, const Held& b) { return a.range.begin < b.range.begin; });
  Held last;
  for (const Held& held : all) {
    require(held.range.begin >= last.range.end, name, " overlap: rank ", last.rank, " holds [",
            last.range.begin, ", ", last.range.end, ") and rank ", held.rank, " holds [",
            held.range.begin, ", ", held.range.end, ")");
    require(!gapless || held.range.begin == last.range.end, name, " have a gap: no rank holds [",
            last.range.end, ", ", held.range.begin, ")");
    last = held;
  }
}

// The terms of ranges that meet cancel.
std::uint64_t fingerprint(std::span<const Range> ranges) {
  std::uint64_t sum = 0;
  for (const Range& range : ranges) {
    sum += hash_next(0, range.end) - hash_next(0, range.begin);
  }
  return sum;
}

}  // namespace flexattn::mpi
