// Usage: fuzz_test TARGET INPUTS [SEED]
//
// Runs a fuzz target on its seeds, and then on seeded mutations of them. It needs no libFuzzer, and
// has no coverage to guide it.

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <tuple>

#include "fuzz/target.h"
#include "support/random.h"

namespace flexattn::fuzz {
namespace {

std::string shown_on_abort;

void show_input(int /*signal*/) {
  std::ignore = ::write(STDERR_FILENO, shown_on_abort.data(), shown_on_abort.size());
}

void run(const Target& target, const std::string& input) {
  shown_on_abort = "The input: \"" + escaped(input) + "\"\n";
  target.run(input);
}

void mutate(const Target& target, test::Random& random, std::string& input) {
  const auto any_of = [&](const std::vector<std::string>& list) -> const std::string& {
    return list[random.next() % list.size()];
  };
  const std::size_t at = random.next() % (input.size() + 1);
  const std::size_t length = random.between(0, 3);
  switch (random.between(0, 4)) {
    case 0:
      input.erase(at, length + 1);
      break;
    case 1:
      input.replace(at, length, any_of(target.words));
      break;
    case 2: {
      const std::string& other = any_of(target.seeds);
      input.replace(at, std::string::npos, other, random.next() % other.size());
      break;
    }
    case 3:
      input.replace(at, 1, 1, static_cast<char>('0' + random.between(0, 9)));
      break;
    default:
      input.replace(at, 1, 1, static_cast<char>(random.next()));
  }
}

void run_all(const Target& target, std::int64_t inputs, std::uint64_t seed) {
  test::Random random(seed);
  for (const std::string& input : target.seeds) {
    run(target, input);
  }
  for (std::int64_t i = 0; i < inputs; ++i) {
    std::string input = target.seeds[i % target.seeds.size()];
    for (std::int64_t left = random.pick({1, 1, 2, 4, 8}); left > 0; --left) {
      mutate(target, random, input);
    }
    run(target, input);
  }

  shown_on_abort.clear();
  // Inputs that stop at the first check, or that are all valid, would test little.
  std::size_t have_failed = 0;
  for (const auto& [operation, counts] : tally()) {
    expect(counts.worked > 0, "no input made this work:", operation);
    have_failed += counts.failed > 0 ? 1 : 0;
  }
  expect(4 * have_failed > 3 * tally().size(), "too few operations ever failed");
}

}  // namespace
}  // namespace flexattn::fuzz

int main(int argc, char** argv) {
  using namespace flexattn::fuzz;
  expect(argc == 3 || argc == 4, "usage: fuzz_test TARGET INPUTS [SEED]");
  std::signal(SIGABRT, show_input);
  run_all(find_target(argv[1]), std::strtoll(argv[2], nullptr, 10),
          argc == 4 ? std::strtoull(argv[3], nullptr, 10) : 1);
}
