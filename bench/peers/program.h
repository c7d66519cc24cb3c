#pragma once

// What the peers' programs share: the side of program.py that runs in their process.
//
// A program's arguments are `version`, or FOLDER SECONDS COPIES and then its own. It reads its
// inputs from FOLDER and prints "ready". It runs once, writes FOLDER/out, and prints that run's
// seconds. Then it runs for SECONDS, going round COPIES sets of inputs, and prints the median.

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace peers {

// The peer cannot run the problem in this set-up.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Job {
  std::string folder;
  double seconds = 0;
  int copies = 1;
  std::vector<std::string> arguments;

  void read(const std::string& name, void* to, std::size_t bytes) const {
    std::ifstream file(folder + "/" + name, std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes));
  }

  // `run(copy)` leaves its result in the `bytes` at `out`.
  template <class Run>
  void time(const Run& run, const void* out, std::size_t bytes) const {
    using Clock = std::chrono::steady_clock;
    const auto since = [](Clock::time_point start) {
      return std::chrono::duration<double>(Clock::now() - start).count();
    };
    int runs = 0;
    const auto timed_run = [&] {
      const auto start = Clock::now();
      run(runs++ % copies);
      return since(start);
    };
    std::cout << "ready\n" << std::flush;
    const double first = timed_run();
    {
      std::ofstream file(folder + "/out", std::ios::binary);
      file.exceptions(std::ios::failbit | std::ios::badbit);
      file.write(static_cast<const char*>(out), static_cast<std::streamsize>(bytes));
    }
    std::cout << first << '\n' << std::flush;
    std::vector<double> times;
    const auto start = Clock::now();
    do {
      times.push_back(timed_run());
    } while (since(start) < seconds);
    std::sort(times.begin(), times.end());
    std::cout << (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2 << '\n';
  }
};

struct Version {
  int major;
  int minor;
  int patch;
};

inline int run_program(int argc, char** argv, Version version, void (*body)(const Job&)) {
  constexpr int kUnsupported = 3;
  try {
    const std::vector<std::string> words(argv + 1, argv + argc);
    if (words.at(0) == "version") {
      std::cout << version.major << '.' << version.minor << '.' << version.patch << '\n';
    } else {
      const int copies = std::stoi(words.at(2));
      body({words[0], std::stod(words[1]), copies, {words.begin() + 3, words.end()}});
    }
    return EXIT_SUCCESS;
  } catch (const Unsupported& error) {
    std::cerr << error.what() << '\n';
    return kUnsupported;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}

}  // namespace peers
