#include "bench/ceiling.h"

#include <algorithm>

#include "bench/inputs.h"
#include "bench/stopwatch.h"
#include "core/check.h"
#include "core/math.h"
#include "core/memory.h"
#include "core/threads.h"
#include "cpu/engines/provider.h"

namespace flexattn::bench {
namespace {

constexpr std::int64_t kLineBytes = kCacheLine;
constexpr std::int64_t kLineWords = kLineBytes / 4;

}  // namespace

Isa isa_in_use(const Execution& execution) {
  const std::vector<Isa> isas = system_info().isas;
  if (!execution.max_isa) {
    return isas.front();
  }
  if (std::ranges::find(isas, *execution.max_isa) == isas.end()) {
    std::string names;
    for (const Isa isa : isas) {
      names += concat(names.empty() ? "" : ", ", isa);
    }
    fail(ErrorCode::unsupported, "the instruction set ", *execution.max_isa,
         " is not available here; these are: ", names);
  }
  return *execution.max_isa;
}

GemmProvider gemm_in_use(const Execution& execution) {
  return cpu::choose_provider(execution.gemm);
}

ComputeCeiling::ComputeCeiling(std::vector<ComputeLoop> loops, const Execution& execution)
    : execution_(execution), loops_(std::move(loops)) {}

void ComputeCeiling::sample() {
  // Many items of some tens of microseconds: a thread that stalls leaves its share to the others,
  // and the last item is under 1% of the time.
  constexpr std::int64_t kRounds = 1 << 14;
  constexpr std::int64_t kItemsPerThread = 128;
  const int threads = thread_count(execution_);
  const std::int64_t items = threads * kItemsPerThread;
  for (const ComputeLoop loop : loops_) {
    const double flops = loop(1) * kRounds * static_cast<double>(items);
    const double seconds = seconds_of([&] {
      parallel_for(execution_.pool, threads, items, [&](std::int64_t, int) { loop(kRounds); });
    });
    best_ = std::max(best_, flops / seconds);
  }
}

MemoryCeiling::MemoryCeiling(std::int64_t bytes, std::int64_t copies, const Execution& execution)
    : execution_(execution),
      loops_(read_loops(isa_in_use(execution))),
      buffers_(normal_copies(DType::f32, copies, {ceil_div(bytes, kLineBytes), kLineWords}, 1,
                             execution)) {}

// The first sample tries every loop. Later ones run the best so far, and one challenger.
void MemoryCeiling::sample() {
  if (samples_++ == 0) {
    for (std::size_t loop = 0; loop < loops_.size(); ++loop) {
      time_loop(loop);
    }
  } else {
    time_loop(samples_ % loops_.size());
  }
  time_loop(best_loop_);
}

void MemoryCeiling::time_loop(std::size_t loop) {
  constexpr std::int64_t kItemsPerThread = 32;
  constexpr std::int64_t kMinItemLines = (std::int64_t{256} << 10) / kLineBytes;
  constexpr std::int64_t kMaxItemLines = (std::int64_t{2} << 20) / kLineBytes;
  const int threads = thread_count(execution_);
  const std::int64_t lines = buffers_.size(1);
  // Items are long enough for the prefetchers to get going, unless that would idle a thread.
  const std::int64_t item_lines =
      std::min(std::clamp(lines / (threads * kItemsPerThread), kMinItemLines, kMaxItemLines),
               ceil_div(lines, threads));
  const auto* words =
      static_cast<const std::uint32_t*>(buffers_.select(0, reads_++ % buffers_.size(0)).data());

  const double seconds = seconds_of([&] {
    parallel_for(
        execution_.pool, threads, ceil_div(lines, item_lines), [&](std::int64_t item, int) {
          const std::int64_t begin = item * item_lines;
          // Keeps the reads, whatever the optimiser can see of the loop.
          [[maybe_unused]] const volatile std::uint32_t bits =
              loops_[loop](words + begin * kLineWords, std::min(item_lines, lines - begin));
        });
  });
  const double rate = static_cast<double>(lines * kLineBytes) / seconds;
  if (rate > best_) {
    best_ = rate;
    best_loop_ = loop;
  }
}

}  // namespace flexattn::bench
