// libFuzzer's entry points. run.sh sets the variables that they read.

#include <sanitizer/lsan_interface.h>
#include <sys/time.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <fstream>

#include "fuzz/target.h"

namespace flexattn::fuzz {
namespace {

// libFuzzer's own limits count wall time, which says little on a busy machine.
constexpr itimerval kTimePerInput{.it_interval = {}, .it_value = {.tv_sec = 5, .tv_usec = 0}};
double cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

const Target& target() {
  static const Target chosen = find_target(variable("FLEXATTN_FUZZ_TARGET"));
  return chosen;
}

void write_seeds(const std::string& folder) {
  int number = 0;
  for (const std::string& seed : target().seeds) {
    std::ofstream(folder + "/corpus/seed-" + std::to_string(number++), std::ios::binary) << seed;
  }
  std::ofstream words(folder + "/words");
  for (const std::string& word : target().words) {
    words << '"' << escaped(word) << "\"\n";
  }
}

void finish() {
  for (const auto& [operation, counts] : tally()) {
    std::fprintf(stderr, "tally: %s worked %s failed %s\n", std::string(operation).c_str(),
                 std::to_string(counts.worked).c_str(), std::to_string(counts.failed).c_str());
  }
  std::fprintf(stderr, "stat::cpu_seconds: %.0f\n", cpu_seconds());
  // On this signal libFuzzer prints its figures, and ends without the check for leaks.
  __lsan_do_leak_check();
  std::raise(SIGUSR1);
}

}  // namespace
}  // namespace flexattn::fuzz

using namespace flexattn::fuzz;

extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  std::signal(SIGPROF, [](int /*signal*/) { report("one input took too long"); });
  if (const std::string folder = variable("FLEXATTN_FUZZ_FOLDER"); !folder.empty()) {
    write_seeds(folder);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static double budget = std::strtod(variable("FLEXATTN_FUZZ_SECONDS").c_str(), nullptr);
  setitimer(ITIMER_PROF, &kTimePerInput, nullptr);
  target().run({reinterpret_cast<const char*>(data), size});
  const itimerval never{};
  setitimer(ITIMER_PROF, &never, nullptr);
  if (budget > 0 && cpu_seconds() >= budget) {
    budget = 0;
    finish();
  }
  return 0;
}
