#include "bench/ceiling.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <map>

#include "bench/inputs.h"
#include "bench/stopwatch.h"
#include "core/check.h"
#include "core/mapping.h"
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

std::int64_t last_level_cache_bytes() {
  // For each level, the size of each cache by the CPUs that share it.
  std::map<int, std::map<std::string, std::int64_t>> levels;
  for (long cpu = 0; cpu < sysconf(_SC_NPROCESSORS_CONF); ++cpu) {
    for (int index = 0;; ++index) {
      const std::string folder = concat("/sys/devices/system/cpu/cpu", cpu, "/cache/index", index);
      int level = 0;
      std::string cpus;
      std::int64_t kibibytes = 0;
      if (!(std::ifstream(folder + "/level") >> level)) {
        break;
      }
      std::ifstream(folder + "/shared_cpu_list") >> cpus;
      std::ifstream(folder + "/size") >> kibibytes;
      levels[level][cpus] = kibibytes << 10;
    }
  }
  std::int64_t total = 0;
  if (!levels.empty()) {
    for (const auto& [cpus, bytes] : levels.rbegin()->second) {
      total += bytes;
    }
  }
  return total;
}

ComputeCeiling::ComputeCeiling(std::vector<ComputeLoop> loops, const Execution& execution)
    : execution_(execution), loops_(std::move(loops)) {}

double ComputeCeiling::sample() const {
  // Many items of some tens of microseconds: a thread that stalls leaves its share to the others,
  // and the last item is under 1% of the time.
  constexpr std::int64_t kRounds = 1 << 14;
  constexpr std::int64_t kItemsPerThread = 128;
  const int threads = thread_count(execution_);
  const std::int64_t items = threads * kItemsPerThread;
  double best = 0;
  for (const ComputeLoop loop : loops_) {
    const double flops = loop(1) * kRounds * static_cast<double>(items);
    const double seconds = seconds_of([&] {
      parallel_for(execution_.pool, threads, items, [&](std::int64_t, int) { loop(kRounds); });
    });
    best = std::max(best, flops / seconds);
  }
  return best;
}

MemoryCeiling::MemoryCeiling(std::int64_t bytes, std::int64_t copies, const Execution& execution)
    : execution_(execution),
      loops_(read_loops(isa_in_use(execution))),
      lines_(ceil_div(bytes, kLineBytes)),
      copies_(copies),
      buffers_(map_memory(lines_ * copies * kLineBytes, true, "the memory ceiling")),
      best_rates_(loops_.size()) {
  // Each NUMA node gets the pages that its threads write first.
  constexpr std::int64_t kPiece = std::int64_t{1} << 18;
  const std::int64_t words = lines_ * copies * kLineBytes / 8;
  parallel_for(execution.pool, thread_count(execution), ceil_div(words, kPiece),
               [&](std::int64_t piece, int) {
                 auto* all = reinterpret_cast<std::uint64_t*>(buffers_.get());
                 for (std::int64_t i = piece * kPiece; i < std::min(words, (piece + 1) * kPiece);
                      ++i) {
                   all[i] = random_bits(1, i);
                 }
               });
}

// The first sample tries every loop. Later ones run the best so far, and one challenger.
double MemoryCeiling::sample() {
  double rate = 0;
  for (std::size_t loop = 0; loop < loops_.size(); ++loop) {
    if (samples_ == 0 || loop == samples_ % loops_.size()) {
      rate = std::max(rate, time_loop(loop));
    }
  }
  ++samples_;
  return std::max(rate, time_loop(std::ranges::max_element(best_rates_) - best_rates_.begin()));
}

double MemoryCeiling::time_loop(std::size_t loop) {
  constexpr std::int64_t kItemsPerThread = 32;
  constexpr std::int64_t kMinItemLines = (std::int64_t{256} << 10) / kLineBytes;
  constexpr std::int64_t kMaxItemLines = (std::int64_t{2} << 20) / kLineBytes;
  const int threads = thread_count(execution_);
  const std::int64_t lines = lines_;
  // Items are long enough for the prefetchers to get going, unless that would idle a thread.
  const std::int64_t item_lines =
      std::min(std::clamp(lines / (threads * kItemsPerThread), kMinItemLines, kMaxItemLines),
               ceil_div(lines, threads));
  const auto* words = reinterpret_cast<const std::uint32_t*>(buffers_.get()) +
                      reads_++ % copies_ * lines * kLineWords;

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
  best_rates_[loop] = std::max(best_rates_[loop], rate);
  return rate;
}

}  // namespace flexattn::bench
