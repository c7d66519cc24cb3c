#include "flexattn/additive_mask.h"

#include <limits>
#include <utility>
#include <vector>

#include "core/access.h"
#include "core/check.h"
#include "core/operands.h"
#include "core/scalar.h"
#include "core/threads.h"
#include "mask/additive_scan.h"
#include "mask/block_mask_data.h"
#include "mask/grid.h"

namespace flexattn {
namespace mask {

// What one `read` found. Options share it, so it changes only once they are gone.
struct Reading {
  std::shared_ptr<RunRows> rows = std::make_shared<RunRows>();
  BlockMaskData blocks;
  std::vector<std::int64_t> lengths;
  bool adds = false;

  bool same_as(const Reading& other) const {
    return adds == other.adds && lengths == other.lengths && *rows == *other.rows;
  }
};

}  // namespace mask

namespace {

using detail::Access;
using mask::kAdditiveKeyBlock;
using mask::kAdditiveQueryBlock;
using mask::Reading;

// Fewer values than this do not repay another thread.
constexpr std::int64_t kValuesPerThread = 1 << 17;

bool is_free(const std::shared_ptr<Reading>& reading) {
  // A BlockMask that was made from its blocks holds the rows alone.
  return reading.use_count() == 1 && reading->rows.use_count() <= 2;
}

}  // namespace

struct AdditiveMask::State {
  State(const Tensor& values, std::int64_t batch_entries, std::int64_t query_heads)
      : table(values, "additive_mask"), batch(batch_entries), heads(query_heads) {
    shape.batch_planes = values.size(0) > 1 ? batch : 1;
    shape.head_planes = values.size(1) > 1 ? heads : 1;
    shape.batch = batch;
    shape.heads = heads;
    shape.q_len = values.size(2);
    shape.kv_len = values.size(3);
    shape.q_block = kAdditiveQueryBlock;
    shape.kv_block = kAdditiveKeyBlock;
    mask::checked_blocks(shape.kv_len, shape.kv_block);
    mask::check_row_count(shape);
    shape.mod = [&](const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
      return at(b, h, q, kv) != -std::numeric_limits<float>::infinity();
    };
    auto views = std::make_shared<expr::Snapshot>();
    views->borrow(*Access::graph(shape.mod));
    shape.snapshot = std::move(views);
    added = [&](const Expr& score, const Expr& b, const Expr& h, const Expr& q, const Expr& kv) {
      return score + at(b, h, q, kv);
    };
  }

  Expr at(const Expr& b, const Expr& h, const Expr& q, const Expr& kv) const {
    const auto repeated = [](const Expr& index, std::int64_t size, std::int64_t wanted) -> Expr {
      return size == 1 ? Expr(0) : size == wanted ? index : index % size;
    };
    const Tensor& values = table.values();
    return table(repeated(b, values.size(0), batch), repeated(h, values.size(1), heads), q, kv);
  }

  // The flags of one row of blocks. Rows are [the values' batch][their heads][query blocks].
  std::span<std::uint8_t> flags_of(std::int64_t row) {
    return std::span(flags).subspan(row * shape.kv_blocks(), shape.kv_blocks());
  }

  void scan(const Execution& execution, std::vector<std::int64_t>& lengths) {
    const Tensor& values = table.values();
    lengths.resize(batch);
    for (std::int64_t b = 0; b < batch; ++b) {
      lengths[b] = b < values.size(0) ? mask::shown_length(values, b) : lengths[b - values.size(0)];
    }
    const std::int64_t q_blocks = shape.q_blocks();
    const std::int64_t rows = values.size(0) * values.size(1) * q_blocks;
    flags.resize(rows * shape.kv_blocks());
    const int threads = thread_count(execution);
    const auto scan_row = [&](std::int64_t row, int /*worker*/) {
      const std::int64_t b = row / q_blocks / values.size(1);
      const Span queries =
          mask::positions_of(Span{0, 1}.shifted(row % q_blocks), kAdditiveQueryBlock, shape.q_len);
      mask::scan_blocks(values, b, row / q_blocks % values.size(1), queries, lengths[b],
                        flags_of(row));
    };
    parallel_for(
        execution.pool, threads, rows, scan_row,
        static_cast<int>(std::clamp<std::int64_t>(values.numel() / kValuesPerThread, 1, threads)));
  }

  void list_runs(Reading& reading) {
    const Tensor& values = table.values();
    std::uint8_t any = 0;
    bool partial = false;
    reading.rows->clear();
    for (std::int64_t plane = 0; plane < shape.planes(); ++plane) {
      const std::int64_t b = plane / shape.head_planes % values.size(0);
      const std::int64_t first = b * values.size(1) + plane % shape.head_planes % values.size(1);
      for (std::int64_t block = 0; block < shape.q_blocks(); ++block) {
        const std::span<const std::uint8_t> row = flags_of(first * shape.q_blocks() + block);
        for (Span run; run.begin < std::ssize(row); run.begin = run.end) {
          const std::uint8_t kind = row[run.begin];
          while (run.end < std::ssize(row) && row[run.end] == kind) {
            ++run.end;
          }
          if ((kind & mask::kShows) != 0) {
            const bool full = (kind & mask::kHides) == 0;
            reading.rows->append(mask::run_of(run, full));
            partial = partial || !full;
            any |= kind;
          }
        }
        reading.rows->end_row();
        mask::check_run_count(reading.rows->runs());
      }
    }
    reading.adds = (any & mask::kAdds) != 0;
    ++shape.edition;
    reading.blocks = shape;
    reading.blocks.rows = reading.rows;
    if (!partial) {
      reading.blocks.mod = {};
      reading.blocks.snapshot = nullptr;
    }
  }

  Captured table;
  std::int64_t batch;
  std::int64_t heads;
  mask::BlockMaskData shape;  // Without rows.
  ScoreMod added;
  std::vector<std::uint8_t> flags;
  std::shared_ptr<Reading> current;
  std::shared_ptr<Reading> spare;
};

AdditiveMask::AdditiveMask(const Tensor& values, std::int64_t batch, std::int64_t heads) {
  guarded([&] {
    const Named named{"an additive mask", values};
    check_rank(named, 4, "[batch, heads, q_len, kv_len]");
    check_on_host(named);
    require(is_compute_dtype(values.dtype()), named.name, " must be f32, bf16 or f16, but is ",
            values.dtype());
    const auto divides = [](std::int64_t size, std::int64_t wanted) {
      return size > 0 && wanted >= size && wanted % size == 0;
    };
    require(divides(values.size(0), batch) && divides(values.size(1), heads), named.name,
            " of sizes ", values.sizes(), " cannot be repeated to a batch of ", batch, " with ",
            heads, " heads");
    state_ = std::make_unique<State>(values, batch, heads);
  });
}

AdditiveMask::AdditiveMask(AdditiveMask&& other) noexcept = default;
AdditiveMask& AdditiveMask::operator=(AdditiveMask&& other) noexcept = default;
AdditiveMask::~AdditiveMask() = default;

AdditiveMask::State& AdditiveMask::state() const {
  require(state_ != nullptr, "the additive mask was moved from");
  return *state_;
}

bool AdditiveMask::read(const Execution& execution) {
  return guarded([&] {
    State& own = state();
    if (!is_free(own.spare)) {
      own.spare = std::make_shared<Reading>();
    }
    own.scan(execution, own.spare->lengths);
    own.list_runs(*own.spare);
    if (own.current != nullptr && own.current->same_as(*own.spare)) {
      return false;
    }
    std::swap(own.current, own.spare);
    return true;
  });
}

AttentionOptions AdditiveMask::options() const {
  const State& own = state();
  require(own.current != nullptr, "the additive mask has not been read");
  const Reading& reading = *own.current;
  AttentionOptions options{
      .score_mod = reading.adds ? own.added : ScoreMod(),
      .kv_lens = Tensor(reading.lengths.data(), {own.batch}, {.owner = own.current})};
  Access::data(options.block_mask) = {own.current, &reading.blocks};
  return options;
}

Expr AdditiveMask::operator()(const Expr& b, const Expr& h, const Expr& q, const Expr& kv) const {
  return state().at(b, h, q, kv);
}

}  // namespace flexattn
