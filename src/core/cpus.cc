#include "core/cpus.h"

#include <fcntl.h>
#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <span>
#include <string_view>

namespace flexattn {
namespace {

// Empty if it cannot be read. A null character follows it.
std::string_view read_file(const char* path, std::span<char> buffer) {
  const int file = open(path, O_RDONLY | O_CLOEXEC);
  const auto size =
      std::max<ssize_t>(file < 0 ? 0 : read(file, buffer.data(), buffer.size() - 1), 0);
  if (file >= 0) {
    close(file);
  }
  buffer[size] = '\0';
  return {buffer.data(), static_cast<std::size_t>(size)};
}

std::string_view take_until(char separator, std::string_view& text) {
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

bool lists_cpu(std::string_view controllers) {
  while (!controllers.empty()) {
    if (take_until(',', controllers) == "cpu") {
      return true;
    }
  }
  return false;
}

// The two versions of control groups write "no limit" as "max" and as -1.
std::optional<int> quota_of(const char* mount, bool unified, std::string_view group) {
  const auto numbers = [&](const char* name) {
    std::array<char, 1024> path{};
    std::array<char, 64> text{};
    std::snprintf(path.data(), path.size(), "%s%s%.*s/%s", mount, unified ? "" : "/cpu",
                  static_cast<int>(group.size()), group.data(), name);
    read_file(path.data(), text);
    char* rest = nullptr;
    const long long first = std::strtoll(text.data(), &rest, 10);
    return std::pair(first, std::strtoll(rest, nullptr, 10));
  };
  auto [time, period] = numbers(unified ? "cpu.max" : "cpu.cfs_quota_us");
  if (time > 0 && !unified) {
    period = numbers("cpu.cfs_period_us").first;
  }
  if (time <= 0 || period <= 0) {
    return {};
  }
  return static_cast<int>(std::clamp<long long>(time / period, 1, CpuSet::kMostCpus));
}

}  // namespace

CpuSet CpuSet::usable() {
  CpuSet set;
  sched_getaffinity(0, sizeof(set.sets_), set.sets_.data());
  const int places = omp_get_proc_bind() != omp_proc_bind_false ? omp_get_num_places() : 0;
  for (int place = 0; place < places; ++place) {
    std::array<int, 512> cpus;
    if (const int count = omp_get_place_num_procs(place); count <= std::ssize(cpus)) {
      omp_get_place_proc_ids(place, cpus.data());
      std::for_each_n(cpus.begin(), count, [&](int cpu) { set.add(cpu); });
    }
  }
  return set;
}

CpuSet CpuSet::operator&(const CpuSet& other) const {
  CpuSet both;
  CPU_AND_S(sizeof(sets_), both.sets_.data(), sets_.data(), other.sets_.data());
  return both;
}

// Each group above the process's own may have a limit too. A container often sees its own group as
// the root, under a name that then leads nowhere.
std::optional<int> read_cpu_quota(const char* membership, const char* mount) {
  std::array<char, 4096> buffer;
  std::optional<int> least;
  for (std::string_view lines = read_file(membership, buffer); !lines.empty();) {
    std::string_view group = take_until('\n', lines);
    take_until(':', group);
    const std::string_view controllers = take_until(':', group);
    for (bool more = controllers.empty() || lists_cpu(controllers); more;) {
      if (const std::optional<int> quota = quota_of(mount, controllers.empty(), group)) {
        least = std::min(*quota, least.value_or(*quota));
      }
      more = group.size() > 1 && group.front() == '/';
      group = group.substr(0, group.rfind('/'));
    }
  }
  return least;
}

std::optional<int> cpu_quota() {
  static constinit std::atomic<int> quota = 0;
  static constinit std::atomic<std::time_t> read_at = -1;
  if (const std::time_t now = std::time(nullptr); read_at != now) {
    quota = read_cpu_quota().value_or(0);
    read_at = now;
  }
  const int known = quota;
  return known > 0 ? std::optional(known) : std::nullopt;
}

}  // namespace flexattn
