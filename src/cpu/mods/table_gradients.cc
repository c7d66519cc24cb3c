#include "cpu/mods/table_gradients.h"

#include <algorithm>

#include "core/threads.h"

namespace flexattn::cpu {
namespace {

// Fewer notes or entries than this are not worth another thread.
constexpr std::int64_t kGrain = 1 << 15;

std::int64_t count_pieces(std::int64_t work, std::int64_t most) {
  return std::min(ceil_div(work, kGrain), most);
}

Span piece_of(Span whole, std::int64_t piece, std::int64_t pieces) {
  return Span{whole.size() * piece / pieces, whole.size() * (piece + 1) / pieces}.shifted(
      whole.begin);
}

}  // namespace

TableGradients::TableGradients(std::span<const Tensor> outputs, std::span<double> sums,
                               ThreadPool* pool, int threads)
    : outputs_(outputs), sums_(sums), pool_(pool), threads_(threads) {
  const std::int64_t pieces = count_pieces(std::ssize(sums), threads);
  parallel_for(pool, threads, pieces, [&](std::int64_t piece, int /*worker*/) {
    const Span own = piece_of({0, std::ssize(sums)}, piece, pieces);
    std::ranges::fill(sums.subspan(own.begin, own.size()), 0);
  });
}

// Each thread takes a range of entries, so each entry still gets its notes in order.
void TableGradients::add(std::span<const Notes> items) const {
  Span entries = Notes::kNone;
  std::int64_t count = 0;
  for (const Notes& item : items) {
    entries = hull(entries, item.entries_);
    count += item.count_;
  }
  const std::int64_t pieces = count_pieces(count, threads_);
  parallel_for(pool_, threads_, pieces, [&](std::int64_t piece, int /*worker*/) {
    const Span own = piece_of(entries, piece, pieces);
    for (const Notes& item : items) {
      if (own.intersect(item.entries_).empty()) {
        continue;
      }
      for (const auto [entry, value] : std::span(item.room_, item.count_)) {
        if (entry >= own.begin && entry < own.end) {
          sums_[entry] += value;
        }
      }
    }
  });
}

void TableGradients::write() const {
  const double* sums = sums_.data();
  for (const Tensor& output : outputs_) {
    if (output.numel() == 0) {
      continue;
    }
    const Tensor to = output.rank() > 0 ? output : output.unsqueeze(0);
    const Tensor from(sums, to.sizes());
    sums += to.numel();
    const auto dim = static_cast<int>(std::ranges::max_element(to.sizes()) - to.sizes().begin());
    const std::int64_t pieces =
        count_pieces(to.numel(), std::min<std::int64_t>(threads_, to.size(dim)));
    parallel_for(pool_, threads_, pieces, [&](std::int64_t piece, int /*worker*/) {
      const Span own = piece_of({0, to.size(dim)}, piece, pieces);
      to.slice(dim, own.begin, own.end).copy_from(from.slice(dim, own.begin, own.end));
    });
  }
}

}  // namespace flexattn::cpu
