#include "mask/build.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "core/threads.h"
#include "mask/block_judge.h"
#include "mask/grid.h"
#include "mask/run_forecast.h"
#include "mask/verdict.h"

namespace flexattn::mask {
namespace {

// One work item is a band of consecutive rows, which is cut where it crosses into another plane.
constexpr std::int64_t kMinBandRows = 4;
constexpr int kMaxBandDepth = 8;
constexpr std::int64_t kMaxBandRows = 1 << kMaxBandDepth;
constexpr std::int64_t kBandsPerThread = 8;

// A sample costs about 130 bounds and a piece 2, so the forecast takes under a tenth of the time.
constexpr std::int64_t kPiecesPerSample = 1024;

// Key blocks that are not known to be empty, with what is known of them.
struct Piece {
  Span blocks;
  Verdict verdict;
};

// One thread's state.
class Builder {
 public:
  explicit Builder(const BlockMaskData& mask) : mask_(mask), judge_(mask), forecast_(mask) {}

  void build_band(std::int64_t plane, Span band, RunRows& rows) {
    plane_ = plane;
    const Piece everything{{0, mask_.kv_blocks()}, {}};
    refine(band, std::span(&everything, everything.blocks.empty() ? 0 : 1), 0, rows);
  }

 private:
  // Decides what it can for all rows of the band at once, and leaves the rest to its two halves.
  // So the work follows the length of the mask's edges, not its area.
  void refine(Span band, std::span<const Piece> known, int depth, RunRows& rows) {
    std::vector<Piece>& pieces = pieces_[depth];
    pieces.clear();
    const auto judge_blocks = [&](Span blocks) { return judge_.bound({plane_, band, blocks}); };
    const auto emit = [&](Span blocks, Verdict verdict) {
      if (++emitted_ % kPiecesPerSample == 0) {
        forecast_.sample(judge_);
      }
      if (band.size() == 1) {
        const BlockKind kind = judge_.classify({plane_, band, blocks}, verdict);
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

  const BlockMaskData& mask_;
  BlockJudge judge_;
  RunForecast forecast_;
  std::int64_t plane_ = 0;
  std::int64_t emitted_ = 0;
  std::array<std::vector<Piece>, kMaxBandDepth + 1> pieces_;  // One list per level of refine().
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
