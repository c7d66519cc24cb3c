#include "bench/scaling.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "bench/stopwatch.h"
#include "core/check.h"
#include "core/threads.h"

namespace flexattn::bench {
namespace {

constexpr int kFewestRounds = 5;
constexpr double kCountSeconds = 0.02;

// Some of the default threads. A case keeps its Execution, so this is how their number changes.
class SomeThreads final : public ThreadPool {
 public:
  explicit SomeThreads(int all) : used(all), all_(all) {}

  int threads() const override { return used; }
  void run(int count, Task task, void* context) override {
    run_tasks(nullptr, all_, count, task, context);
  }

  int used;

 private:
  int all_;
};

// 1, 2, 4, 6, 8, 12, 16, 24 and so on, up to `all`.
std::vector<int> thread_counts(int all) {
  std::vector<int> counts;
  for (int power = 1; power < all; power *= 2) {
    counts.push_back(power);
    if (power >= 4 && power * 3 / 2 < all) {
      counts.push_back(power * 3 / 2);
    }
  }
  counts.push_back(all);
  return counts;
}

}  // namespace

Scaling measure_scaling(const Workload& workload, const MeasureOptions& options) {
  SomeThreads pool(thread_count(options.execution));
  const std::vector<int> counts = thread_counts(pool.used);
  MeasureOptions pooled = options;
  pooled.execution.threads = 0;
  pooled.execution.pool = &pool;
  const std::unique_ptr<Case> subject = workload.make_case(pooled.execution);
  const std::int64_t copies = copies_needed(subject->work(), pooled);
  subject->set_up(copies);

  std::vector<std::vector<double>> seconds(counts.size());
  std::vector<std::vector<double>> speedups(counts.size());
  std::vector<std::vector<double>> calls(counts.size());
  std::int64_t runs = 0;
  const Stopwatch total;
  for (int round = 0; round < kFewestRounds || total.seconds() < options.seconds; ++round) {
    for (std::size_t index = 0; index < counts.size(); ++index) {
      pool.used = counts[index];
      std::vector<double> turn;
      for (const Stopwatch watch;
           turn.empty() || watch.seconds() < std::min(kCountSeconds, options.seconds);) {
        turn.push_back(seconds_of([&] { subject->run(runs++ % copies); }));
      }
      calls[index].insert(calls[index].end(), turn.begin(), turn.end());
      seconds[index].push_back(median(turn));
      speedups[index].push_back(seconds.front().back() / seconds[index].back());
    }
  }
  Scaling result{workload.name, {}, subject->check()};
  for (std::size_t index = 0; index < counts.size(); ++index) {
    std::ranges::sort(calls[index]);
    result.points.push_back({counts[index], median(seconds[index]), median(speedups[index]),
                             calls[index][calls[index].size() * 99 / 100]});
  }
  return result;
}

// Both axes are logarithmic and alike, so perfect scaling is the diagonal. Workloads' names need no
// escaping.
std::string draw_scaling(std::span<const Scaling> results) {
  constexpr int kMargin = 56;
  constexpr int kSide = 440;
  constexpr int kLine = 18;
  constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#cc79a7",
                                   "#e69f00", "#56b4e9", "#000"};
  double top = 2;
  double bottom = 1;
  for (const Scaling& scaling : results) {
    for (const Scaling::Point& point : scaling.points) {
      top = std::max({top, point.speedup, static_cast<double>(point.threads)});
      bottom = std::min(bottom, point.speedup);
    }
  }
  const auto x = [&](double threads) {
    return kMargin + std::lround(kSide * std::log(threads) / std::log(top));
  };
  const auto y = [&](double speedup) {
    return kMargin + std::lround(kSide * std::log(top / speedup) / std::log(top / bottom));
  };
  const auto line = [](long x1, long y1, long x2, long y2, const char* style) {
    return concat("<path d='M", x1, " ", y1, "L", x2, " ", y2, "' ", style, "/>\n");
  };
  const auto label = [](long left, long base, const auto& text, const std::string& style) {
    return concat("<text x='", left, "' y='", base, "' ", style, ">", text, "</text>\n");
  };
  std::string svg =
      concat("<svg xmlns='http://www.w3.org/2000/svg' width='", kSide + 2 * kMargin + 200,
             "' height='", 2 * kMargin + std::max<long>(kSide, kLine * std::ssize(results)),
             "' font-family='sans-serif' font-size='13'>\n<rect width='100%' height='100%' "
             "fill='#fff'/>\n",
             label(kMargin, kMargin - kLine, "Measured speed-up over one thread", "font-size='15'"),
             label(kMargin + kSide / 2, y(bottom) + 2L * kLine, "threads", "text-anchor='middle'"),
             line(x(1), y(1), x(top), y(top), "stroke='#888' stroke-dasharray='4'"));
  for (int tick = 1; tick <= top; tick *= 2) {
    svg += concat(line(x(tick), y(top), x(tick), y(bottom), "stroke='#ddd'"),
                  line(x(1), y(tick), x(top), y(tick), "stroke='#ddd'"),
                  label(x(tick), y(bottom) + kLine, tick, "text-anchor='middle'"),
                  label(kMargin - 8, y(tick) + 4, tick, "text-anchor='end'"));
  }
  for (std::size_t index = 0; index < results.size(); ++index) {
    const char* colour = kColours[index % kColours.size()];
    svg += concat("<polyline fill='none' stroke-width='2' stroke='", colour, "' stroke-dasharray='",
                  index / kColours.size() * 3, "' points='");
    for (const Scaling::Point& point : results[index].points) {
      svg += concat(x(point.threads), ",", y(point.speedup), " ");
    }
    svg += "'/>\n" + label(kSide + kMargin + kLine, kMargin + kLine * static_cast<long>(index),
                           concat(results[index].name, ": ",
                                  std::round(results[index].points.back().speedup * 10) / 10),
                           concat("fill='", colour, "'"));
  }
  return svg + "</svg>\n";
}

}  // namespace flexattn::bench
