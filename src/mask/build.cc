#include "mask/build.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "core/access.h"
#include "core/threads.h"
#include "expr/evaluate.h"
#include "flexattn/block_mask.h"
#include "mask/grid.h"
#include "mask/scanner.h"
#include "mask/verdict.h"

namespace flexattn::mask {
namespace {

// One work item is a band of consecutive rows, which is cut where it crosses into another plane.
constexpr std::int64_t kMinBandRows = 4;
constexpr int kMaxBandDepth = 8;
constexpr std::int64_t kMaxBandRows = 1 << kMaxBandDepth;
constexpr std::int64_t kBandsPerThread = 8;

// Boxes are halved down to this many queries, and Scanner::kLanes keys. Analysing a smaller one
// would cost much of what scanning it does.
constexpr std::int64_t kScanQueries = 16;

// Key blocks that are not known to be empty, with what is known of them.
struct Piece {
  Span blocks;
  Verdict verdict;
};

// One thread's state.
class Builder {
 public:
  explicit Builder(const BlockMaskData& mask)
      : mask_(mask),
        graph_(*detail::Access::graph(mask.mod)),
        tables_(mask.snapshot->tables()),
        ranges_(graph_.nodes.size()),
        values_(graph_.nodes.size()) {}

  void build_band(std::int64_t plane, Span band, RunRows& rows) {
    const std::int64_t b = plane / mask_.head_planes;
    const std::int64_t h = plane % mask_.head_planes;
    b_ = {b, b + 1};
    h_ = {h, h + 1};
    const Piece everything{{0, mask_.kv_blocks()}, {}};
    refine(band, std::span(&everything, everything.blocks.empty() ? 0 : 1), 0, rows);
  }

 private:
  expr::Box box_of(Span band, Span blocks) const {
    return {b_, h_, positions_of(band, mask_.q_block, mask_.q_len),
            positions_of(blocks, mask_.kv_block, mask_.kv_len)};
  }

  // Decides what it can for all rows of the band at once, and leaves the rest to its two halves.
  // So the work follows the length of the mask's edges, not its area.
  void refine(Span band, std::span<const Piece> known, int depth, RunRows& rows) {
    std::vector<Piece>& pieces = pieces_[depth];
    pieces.clear();
    const auto judge_blocks = [&](Span blocks) {
      return judge(graph_, tables_, box_of(band, blocks), ranges_);
    };
    const auto emit = [&](Span blocks, Verdict verdict) {
      if (band.size() == 1) {
        const BlockKind kind = classify(box_of(band, blocks), verdict);
        if (kind != BlockKind::empty) {
          rows.append(run_of(blocks, kind == BlockKind::full));
          check_run_count(rows.runs());
        }
      } else if (!verdict.decided() || verdict.may_show) {
        pieces.push_back({blocks, verdict});
      }
    };
    for (const Piece& piece : known) {
      if (piece.verdict.decided()) {
        emit(piece.blocks, piece.verdict);
      } else {
        bisect(piece.blocks, band.size(), judge_blocks, emit);
      }
    }
    if (band.size() == 1) {
      rows.end_row();
      return;
    }
    const std::int64_t middle = band.begin + band.size() / 2;
    refine({band.begin, middle}, pieces, depth + 1, rows);
    refine({middle, band.end}, pieces, depth + 1, rows);
  }

  BlockKind classify(const expr::Box& box, Verdict verdict) {
    Seen seen;
    if (verdict.may_show && verdict.may_hide) {
      probe_corners(box, seen);
    }
    search(box, verdict, seen);
    if (seen.both()) {
      return BlockKind::partial;
    }
    return seen.visible ? BlockKind::full : BlockKind::empty;
  }

  // An edge of the mask that crosses a block nearly always separates two of its corners.
  void probe_corners(const expr::Box& box, Seen& seen) {
    const std::int64_t last_q = box.q.end - 1;
    const std::int64_t last_kv = box.kv.end - 1;
    for (const auto& [q, kv] : {std::pair(box.q.begin, last_kv), std::pair(last_q, box.kv.begin),
                                std::pair(box.q.begin, box.kv.begin), std::pair(last_q, last_kv)}) {
      expr::evaluate(graph_, tables_, {b_.begin, h_.begin, q, kv}, 0, values_);
      (values_[graph_.result].i != 0 ? seen.visible : seen.hidden) = true;
      if (seen.both()) {
        return;
      }
    }
  }

  // Adds what the box holds to `seen`, and throws if it holds a fault.
  void search(const expr::Box& box, Verdict verdict, Seen& seen) {
    if (verdict.may_show != verdict.may_hide) {
      (verdict.may_show ? seen.visible : seen.hidden) = true;
    }
    const auto settled = [&] { return verdict.decided() || (seen.both() && !verdict.may_fault); };
    if (settled()) {
      return;
    }
    if (box.q.size() <= kScanQueries && box.kv.size() <= Scanner::kLanes) {
      if (scanner_ == nullptr) {
        scanner_ = std::make_unique<Scanner>(graph_, tables_);
      }
      scanner_->scan(box, verdict.may_fault, seen);
      return;
    }
    const bool by_query = box.q.size() * Scanner::kLanes > box.kv.size() * kScanQueries;
    const Span whole = by_query ? box.q : box.kv;
    const std::int64_t middle = whole.begin + whole.size() / 2;
    for (const Span half : {Span{whole.begin, middle}, Span{middle, whole.end}}) {
      expr::Box part = box;
      (by_query ? part.q : part.kv) = half;
      if (!settled()) {
        search(part, judge(graph_, tables_, part, ranges_), seen);
      }
    }
  }

  const BlockMaskData& mask_;
  const expr::Graph& graph_;
  std::span<const expr::Table> tables_;
  Span b_;
  Span h_;
  std::vector<expr::Range> ranges_;
  std::vector<expr::Value> values_;
  std::array<std::vector<Piece>, kMaxBandDepth + 1> pieces_;  // One list per level of refine().
  std::unique_ptr<Scanner> scanner_;                          // Most masks never need it.
};

}  // namespace

RunRows build_rows(const BlockMaskData& mask, const Execution& execution) {
  const int threads = thread_count(execution);
  const std::int64_t q_blocks = mask.q_blocks();
  const std::int64_t row_count = mask.planes() * q_blocks;
  const std::int64_t band_rows =
      std::clamp(row_count / (threads * kBandsPerThread), kMinBandRows, kMaxBandRows);
  const std::int64_t bands = ceil_div(row_count, band_rows);

  std::vector<RunRows> parts(bands);
  std::vector<std::unique_ptr<Builder>> builders(threads);
  std::atomic<std::int64_t> runs{0};
  parallel_for(execution.pool, threads, bands, [&](std::int64_t item, int worker) {
    if (builders[worker] == nullptr) {
      builders[worker] = std::make_unique<Builder>(mask);
    }
    // Local, since neighbours in `parts` share cache lines.
    RunRows part;
    const Span wanted = positions_of({item, item + 1}, band_rows, row_count);
    for (std::int64_t plane = wanted.begin / q_blocks; plane * q_blocks < wanted.end; ++plane) {
      builders[worker]->build_band(
          plane, wanted.shifted(-plane * q_blocks).intersect({0, q_blocks}), part);
    }
    check_run_count(runs += part.runs());
    parts[item] = std::move(part);
  });

  RunRows rows;
  rows.reserve(row_count, runs);
  for (RunRows& part : parts) {
    rows.append_rows(part);
    part = {};
  }
  return rows;
}

}  // namespace flexattn::mask
