#pragma once

#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <vector>

namespace flexattn::cli {

// A problem given by flags.
struct CustomProblem {
  std::optional<std::int64_t> batch = {};
  std::optional<std::int64_t> heads = {};
  std::optional<std::int64_t> kv_heads = {};
  std::optional<std::int64_t> len = {};
  std::optional<std::int64_t> q_len = {};
  std::optional<std::int64_t> kv_len = {};
  std::optional<std::int64_t> dim = {};
  std::optional<std::int64_t> v_dim = {};
  std::optional<std::int64_t> block = {};
  std::optional<std::int64_t> q_block = {};
  std::optional<std::int64_t> kv_block = {};
  std::optional<std::int64_t> q_offset = {};
  std::optional<std::string> dtype = {};
  std::optional<std::string> products = {};
  std::optional<std::string> order = {};
  std::optional<std::string> mask = {};
  std::optional<std::string> score = {};
  std::optional<std::string> tables = {};  // A safetensors file.
  std::vector<std::string> aliases = {};
  bool warm = false;

  bool operator==(const CustomProblem&) const = default;
};

struct BenchArguments {
  std::vector<std::string> names = {};
  CustomProblem custom = {};
  bool neighbours = false;
  int threads = 0;
  std::optional<std::string> isa = {};
  std::optional<std::string> gemm = {};
  double seconds = 1;
  bool json = false;
  bool list = false;
  std::optional<std::string> export_folder = {};
  std::optional<std::string> device = {};
  std::vector<int> simulate = {};           // Thread counts.
  std::vector<int> bandwidths = {300};      // Of each simulated NUMA node, in GB/s.
  std::optional<std::string> scaling = {};  // Where its chart goes.
};

// Writes results to `out` and progress to `log`. Throws if a result is wrong, after writing all.
void bench_command(const BenchArguments& arguments, std::FILE* out, std::FILE* log);

}  // namespace flexattn::cli
