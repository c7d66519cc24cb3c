#pragma once

// A ragged batch as separate sequences, the ways to place it in memory, and its oracle.

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "core/check.h"
#include "core/math.h"
#include "support/oracle.h"
#include "support/random.h"

namespace flexattn::test {

using Int = std::int64_t;
using Ints = std::vector<Int>;

inline constexpr std::initializer_list<DType> kStorageTypes = {DType::f32, DType::bf16, DType::f16,
                                                               DType::i8, DType::fp8_e4m3};
inline constexpr std::array kStoredParts = {&KeyValues::k, &KeyValues::v, &KeyValues::k_scales,
                                            &KeyValues::v_scales};

struct Model {
  DType dtype = DType::bf16;
  DType storage = dtype;
  Int heads = 4;
  Int kv_heads = 2;
  Int qk_dim = 16;
  Int v_dim = qk_dim;
  bool latent = false;
};

struct Lengths {
  Int q_len = 0;
  Int kv_len = 0;
};

struct Sequence : Lengths {
  Tensor q;          // [q_len, heads, qk_dim]
  KeyValues stored;  // Packed.
  Ints parents;      // Empty in every sequence or in none, as are the positions.
  Ints positions;
  Int donor = 0;  // An earlier sequence, whose first `shared_keys` keys this one has too.
  Int shared_keys = 0;
  Int start = 0;  // In pages it lacks the keys before this.

  Int old_keys() const { return kv_len - q_len; }

  // The new tokens that `token` descends from, and itself.
  Ints lineage(Int token) const {
    Ints line;
    for (; token >= 0; token = parents[token]) {
      line.push_back(token);
    }
    return line;
  }

  Int position(Int token) const {
    if (!positions.empty()) {
      return positions[token];
    }
    return old_keys() + (parents.empty() ? token : std::ssize(lineage(token)) - 1);
  }
};

inline KeyValues with_latent_values(KeyValues kv, const Model& model) {
  if (model.latent) {
    kv.v = kv.k.slice(-1, 0, model.v_dim);
    kv.v_scales = kv.k_scales;
  }
  return kv;
}

// Copies each part that `to` has, through the two views.
template <class ToView, class FromView>
void copy_rows(const KeyValues& to, const ToView& to_view, const KeyValues& from,
               const FromView& from_view) {
  for (const auto part : kStoredParts) {
    if ((to.*part).defined()) {
      to_view(to.*part).copy_from(from_view(from.*part));
    }
  }
}

inline auto rows(Int begin, Int count) {
  return [=](const Tensor& tensor) { return tensor.slice(0, begin, begin + count); };
}

// Tests change its fields and its tensors' values freely.
struct Batch {
  Batch(const Model& given, const std::vector<Lengths>& lengths, AttentionOptions with = {},
        std::uint64_t seed = 0)
      : model(given), options(std::move(with)), out_dtype(model.dtype) {
    Random random(seed);
    const auto draw = [&](DType dtype, const Dims& sizes, double mean, double deviation) {
      const Tensor values = Tensor::empty(DType::f32, sizes);
      for (float& value : std::span(values.data_as<float>(), values.numel())) {
        value = static_cast<float>(mean + deviation * random.bell());
      }
      return values.to(dtype);
    };
    // Quantized values reach both ends of their range.
    const double spread = model.storage == DType::i8 ? 50 : size_of(model.storage) == 1 ? 170 : 1;
    for (const auto& [q_len, kv_len] : lengths) {
      Sequence& sequence = sequences.emplace_back();
      sequence.q_len = q_len;
      sequence.kv_len = kv_len;
      sequence.q = draw(model.dtype, {q_len, model.heads, model.qk_dim}, 0, 1);
      KeyValues kv{draw(model.storage, {kv_len, model.kv_heads, model.qk_dim}, 0, spread),
                   draw(model.storage, {kv_len, model.kv_heads, model.v_dim}, 0, spread)};
      if (size_of(model.storage) == 1) {
        kv.k_scales = draw(DType::f32, {kv_len, model.kv_heads}, 1 / spread, 0.25 / spread);
        kv.v_scales = draw(DType::f32, {kv_len, model.kv_heads}, 1 / spread, 0.25 / spread);
      }
      sequence.stored = with_latent_values(kv, model);
    }
  }

  void share(Int index, Int donor, Int keys) {
    sequences[index].donor = donor;
    sequences[index].shared_keys = keys;
    copy_rows(sequences[index].stored, rows(0, keys), sequences[donor].stored, rows(0, keys));
  }

  Model model;
  std::vector<Sequence> sequences;
  AttentionOptions options;  // Without outputs or an execution.
  std::optional<Int> window;
  Int first_tokens = 0;
  DType out_dtype;
  ScoreSize score_size;
};

struct Placement {
  Int page_size = 16;                 // 0 packs the keys.
  Layout layout = Layout::row_major;  // Of the keys, the values and their scales.
  std::uint64_t seed = 0;             // Of the order of the pages.
  Int first_page = 0;                 // Those before it are address space alone.
  bool share_prefixes = false;
  Layout query_layout = Layout::row_major;  // Of the outputs too.
  DType index_dtype = DType::i32;
  bool skips_pages = false;
};

// A batch's arguments, in guarded memory. Every unused slot and its scale hold NaN, and the page
// table has -1 wherever it must not be read.
struct Call {
  explicit Call(const Batch& batch, const Placement& placement = {})
      : options(batch.options), out_dtype(batch.out_dtype), out_layout(placement.query_layout) {
    const Model& model = batch.model;
    Ints q_starts = {0};
    Ints parents;
    Ints positions;
    for (const Sequence& sequence : batch.sequences) {
      q_starts.push_back(q_starts.back() + sequence.q_len);
      parents.insert(parents.end(), sequence.parents.begin(), sequence.parents.end());
      positions.insert(positions.end(), sequence.positions.begin(), sequence.positions.end());
    }
    q = poisoned(model.dtype, {q_starts.back(), model.heads, model.qk_dim}, out_layout);
    for (std::size_t r = 0; r < batch.sequences.size(); ++r) {
      q.slice(0, q_starts[r], q_starts[r + 1]).copy_from(batch.sequences[r].q);
    }
    const DType index = placement.index_dtype;
    ragged = {.q_starts = integers(q_starts, index),
              .window = batch.window,
              .parents = parents.empty() ? Tensor() : integers(parents, index),
              .positions = positions.empty() ? Tensor() : integers(positions, index),
              .share_prefixes = placement.share_prefixes,
              .first_tokens = batch.first_tokens};
    if (placement.page_size == 0) {
      pack(batch, placement);
    } else {
      page(batch, placement);
    }
    kv = with_latent_values(kv, model);
  }

  Outputs outputs() const {
    const auto per_row = [&] { return poisoned(DType::f32, {q.size(0), q.size(1)}, out_layout); };
    return {poisoned(out_dtype, {q.size(0), q.size(1), kv.v.size(-1)}, out_layout), per_row(),
            per_row()};
  }

  void run(const Outputs& into, const Execution& execution) const {
    AttentionOptions all = options;
    all.lse = into.lse;
    all.max_scores = into.max_scores;
    all.execution = execution;
    attention(q, kv, into.out, ragged, all);
  }

  Outputs run(const Execution& execution) const {
    Outputs into = outputs();
    run(into, execution);
    return into;
  }

  Plan plan(const Execution& execution) const {
    AttentionOptions all = options;
    all.execution = execution;
    return {q, kv, ragged, all};
  }

  Tensor q;
  KeyValues kv;
  RaggedBatch ragged;
  AttentionOptions options;
  DType out_dtype;
  Layout out_layout;

 private:
  void allocate(const Model& model, const Dims& row_sizes, const Placement& placement) {
    const auto make = [&](DType dtype, std::optional<Int> dim = {}) {
      Dims sizes = row_sizes;
      if (dim) {
        sizes.push_back(*dim);
      }
      return placement.first_page > 0 ? sparse_zeros(dtype, sizes)
                                      : poisoned(dtype, sizes, placement.layout);
    };
    kv = {make(model.storage, model.qk_dim), make(model.storage, model.v_dim)};
    if (size_of(model.storage) == 1) {
      kv.k_scales = make(DType::f32);
      kv.v_scales = make(DType::f32);
    }
  }

  void pack(const Batch& batch, const Placement& placement) {
    Ints starts = {0};
    for (const Sequence& sequence : batch.sequences) {
      starts.push_back(starts.back() + sequence.kv_len);
    }
    allocate(batch.model, {starts.back(), batch.model.kv_heads}, placement);
    for (std::size_t r = 0; r < batch.sequences.size(); ++r) {
      const Sequence& sequence = batch.sequences[r];
      copy_rows(kv, rows(starts[r], sequence.kv_len), sequence.stored, rows(0, sequence.kv_len));
    }
    // Self-attention leaves them to the default.
    if (std::ranges::any_of(batch.sequences, &Sequence::old_keys)) {
      ragged.kv_starts = integers(starts, placement.index_dtype);
    }
  }

  void page(const Batch& batch, const Placement& placement) {
    const Int size = placement.page_size;
    Ints lengths;
    Int columns = 0;
    Int pages = 1;
    for (const Sequence& sequence : batch.sequences) {
      lengths.push_back(sequence.kv_len);
      columns = std::max(columns, ceil_div(sequence.kv_len, size));
      pages += ceil_div(sequence.kv_len, size);
    }
    allocate(batch.model, {placement.first_page + pages, batch.model.kv_heads, size}, placement);
    Ints free(pages);
    std::iota(free.begin(), free.end(), placement.first_page);
    Random random(placement.seed);
    Ints table(lengths.size() * columns, -1);
    Ints starts;
    Ints skipped;
    for (Int r = 0; r < std::ssize(lengths); ++r) {
      const Sequence& sequence = batch.sequences[r];
      Int first_needed = batch.window ? sequence.old_keys() : 0;
      for (Int token = 0; batch.window && token < sequence.q_len; ++token) {
        first_needed = std::min(first_needed, sequence.position(token) - *batch.window + 1);
      }
      const Int start = starts.emplace_back(sequence.start);
      const Int kept =
          batch.first_tokens > 0 ? ceil_div(start + batch.first_tokens, size) : start / size;
      const Int needed = std::max(std::max(first_needed, start) / size, kept);
      skipped.push_back(placement.skips_pages ? random.between(0, needed - kept) : 0);
      for (Int column = start / size; column * size < lengths[r]; ++column) {
        if (column >= kept && column < needed) {
          continue;
        }
        Int& entry = table[r * columns + column - start / size - (column < kept ? 0 : skipped[r])];
        if ((column + 1) * size <= sequence.shared_keys) {
          entry = table[sequence.donor * columns + column];
        }
        if (entry < 0) {
          std::swap(free.back(), free[random.between(0, std::ssize(free) - 1)]);
          entry = free.back();
          free.pop_back();
          const Span own = Span{start, lengths[r]}.shifted(-column * size).intersect({0, size});
          const auto slots = [&](const Tensor& pool) {
            return pool.select(0, entry).transpose(0, 1).slice(0, own.begin, own.end);
          };
          copy_rows(kv, slots, sequence.stored, rows(column * size + own.begin, own.size()));
        }
      }
    }
    if (std::ranges::any_of(batch.sequences, &Sequence::start)) {
      ragged.first_positions = integers(starts, placement.index_dtype);
    }
    if (placement.skips_pages) {
      ragged.skipped_pages = integers(skipped, placement.index_dtype);
    }
    ragged.kv_lens = integers(lengths, placement.index_dtype);
    ragged.page_table = integers(table, placement.index_dtype).view({std::ssize(lengths), columns});
  }
};

// Judges each request by the reference's dense call on float32 copies of its values. Windows, trees
// and positions are tables there, worked out pair by pair.
class BatchOracle {
 public:
  explicit BatchOracle(const Batch& batch) {
    for (Int r = 0; r < std::ssize(batch.sequences); ++r) {
      starts_.push_back(starts_.back() + batch.sequences[r].q_len);
      oracles_.emplace_back(dense_problem(batch, r), batch.model.dtype, batch.model.storage,
                            batch.model.storage);
    }
  }

  testing::AssertionResult accepts(const Outputs& outputs) const {
    for (std::size_t r = 0; r < oracles_.size(); ++r) {
      const Outputs own = outputs.slice(0, starts_[r], starts_[r + 1]);
      if (const auto result =
              oracles_[r].accepts({as_dense(own.out), as_dense(own.lse), as_dense(own.max_scores)});
          !result) {
        return testing::AssertionFailure() << "in request " << r << ", " << result.message();
      }
    }
    return testing::AssertionSuccess();
  }

  // The reference's own ragged call included.
  testing::AssertionResult accepts_every_target(const Call& call) const {
    const std::vector<Target> all = with_reference(targets());
    std::string failures;
    for (const Target& target : all) {
      if (const auto result = accepts(call.run(target.execution)); !result) {
        failures += concat("\non ", target.name, ", ", result.message());
      }
    }
    return failures.empty() ? testing::AssertionSuccess()
                            : testing::AssertionFailure()
                                  << call.plan(all[0].execution).explain() << "k has strides "
                                  << to_string(call.kv.k.strides()) << failures;
  }

 private:
  static Tensor dequantized(const Tensor& stored, const Tensor& scales) {
    Tensor values = stored.to(DType::f32);
    if (scales.defined()) {
      auto* elements = values.data_as<float>();
      const auto* factors = scales.data_as<const float>();
      for (Int i = 0, count = values.numel(), dim = values.size(-1); i < count; ++i) {
        elements[i] *= factors[i / dim];
      }
    }
    return values;
  }

  static Problem dense_problem(const Batch& batch, Int r) {
    const Sequence& sequence = batch.sequences[r];
    const AttentionOptions& given = batch.options;
    Problem problem(DType::f32, {}, {.scale = given.scale, .sinks = given.sinks});
    problem.score_size = batch.score_size;
    problem.q = as_dense(sequence.q.to(DType::f32));
    problem.k = as_dense(dequantized(sequence.stored.k, sequence.stored.k_scales));
    problem.v = as_dense(dequantized(sequence.stored.v, sequence.stored.v_scales));
    if (sequence.q_len == 0 || sequence.kv_len == 0) {
      return problem;
    }
    if (given.selected.defined()) {
      Int first = 0;
      for (const Sequence& earlier : std::span(batch.sequences).first(r)) {
        first += earlier.q_len;
      }
      problem.options.selected = as_dense(given.selected.slice(0, first, first + sequence.q_len));
      problem.options.selected_block = given.selected_block;
    }

    Ints queries(sequence.q_len);
    for (Int token = 0; token < sequence.q_len; ++token) {
      queries[token] = sequence.position(token);
    }
    Ints keys(sequence.kv_len);
    for (Int key = 0; key < sequence.kv_len; ++key) {
      keys[key] = key < sequence.old_keys() ? key : queries[key - sequence.old_keys()];
    }
    std::vector<std::int8_t> pairs;
    for (Int token = 0; token < sequence.q_len; ++token) {
      const Ints line = sequence.parents.empty() ? Ints() : sequence.lineage(token);
      for (Int key = 0; key < sequence.kv_len; ++key) {
        const Int new_token = key - sequence.old_keys();
        const bool related =
            line.empty() || new_token < 0 || std::ranges::count(line, new_token) > 0;
        const bool near = !batch.window || queries[token] - keys[key] < *batch.window ||
                          key < sequence.start + batch.first_tokens;
        pairs.push_back(related && near && key >= sequence.start ? 1 : 0);
      }
    }
    const Captured visible(Tensor(std::move(pairs)).view({sequence.q_len, sequence.kv_len}));
    const Captured q_at(std::move(queries));
    const Captured kv_at(std::move(keys));
    const MaskMod mask = given.block_mask.defined() ? given.block_mask.mask_mod() : given.mask_mod;
    problem.options.mask_mod = MaskMod([&](auto b, auto h, auto q, auto kv) {
      const Expr shown = visible(q, kv) != 0;
      return mask.defined() ? shown && mask(b + r, h, q_at(q), kv_at(kv)) : shown;
    });
    if (given.score_mod.defined()) {
      problem.options.score_mod = ScoreMod([&](auto score, auto b, auto h, auto q, auto kv) {
        return given.score_mod(score, b + r, h, q_at(q), kv_at(kv));
      });
    }
    return problem;
  }

  Ints starts_ = {0};
  std::vector<Oracle> oracles_;
};

inline testing::AssertionResult matches_reference(const Batch& batch,
                                                  const Placement& placement = {}) {
  return BatchOracle(batch).accepts_every_target(Call(batch, placement));
}

}  // namespace flexattn::test
