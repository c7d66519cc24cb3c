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

TableGradients::TableGradients(std::span<const Tensor> outputs) : outputs_(outputs) {
  std::int64_t entries = 0;
  for (const Tensor& output : outputs) {
    firsts_.push_back(entries);
    entries += output.numel();
  }
  sums_.resize(entries);
}

// Each thread takes a range of entries, so each entry still gets its notes in order.
void TableGradients::add(std::span<Notes> items, ThreadPool* pool, int threads) {
  Span entries = Notes::kNone;
  std::int64_t count = 0;
  for (const Notes& item : items) {
    entries = hull(entries, item.entries_);
    count += std::ssize(item.notes_);
  }
  const std::int64_t pieces = count_pieces(count, threads);
  parallel_for(pool, threads, pieces, [&](std::int64_t piece, int /*worker*/) {
    const Span own = piece_of(entries, piece, pieces);
    for (const Notes& item : items) {
      if (own.intersect(item.entries_).empty()) {
        continue;
      }
      for (const auto [entry, value] : item.notes_) {
        if (entry >= own.begin && entry < own.end) {
          sums_[entry] += value;
        }
      }
    }
  });
  for (Notes& item : items) {
    item.notes_.clear();
    item.entries_ = Notes::kNone;
  }
}

void TableGradients::write(ThreadPool* pool, int threads) const {
  for (std::size_t table = 0; table < outputs_.size(); ++table) {
    if (outputs_[table].numel() == 0) {
      continue;
    }
    const Tensor to = outputs_[table].rank() > 0 ? outputs_[table] : outputs_[table].unsqueeze(0);
    const Tensor from(&sums_[firsts_[table]], to.sizes());
    const auto dim = static_cast<int>(std::ranges::max_element(to.sizes()) - to.sizes().begin());
    const std::int64_t pieces =
        count_pieces(to.numel(), std::min<std::int64_t>(threads, to.size(dim)));
    parallel_for(pool, threads, pieces, [&](std::int64_t piece, int /*worker*/) {
      const Span own = piece_of({0, to.size(dim)}, piece, pieces);
      to.slice(dim, own.begin, own.end).copy_from(from.slice(dim, own.begin, own.end));
    });
  }
}

}  // namespace flexattn::cpu
