#pragma once

// Each command returns the text to print, or throws having written nothing.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace flexattn::cli {

struct RunArguments {
  std::string input;
  std::string output;
  std::string q = "q";  // The tensors' names.
  std::string k = "k";
  std::string v = "v";
  std::optional<std::string> layout;
  std::optional<std::string> mask;
  std::optional<std::string> score;
  std::vector<std::string> aliases;
  std::optional<double> scale;
  std::optional<std::int64_t> q_offset;
  std::optional<std::string> sinks;    // A tensor's name.
  std::optional<std::string> kv_lens;  // A tensor's name.
  int threads = 0;
  std::optional<std::string> gemm;
  bool out_f32 = false;
  bool check = false;
  bool explain = false;
  std::optional<std::string> device;
};

struct MaskArguments {
  std::string mask;
  std::optional<std::int64_t> len;
  std::optional<std::int64_t> q_len;
  std::optional<std::int64_t> kv_len;
  std::int64_t block = 128;
  std::optional<std::int64_t> q_block;
  std::optional<std::int64_t> kv_block;
  std::int64_t q_offset = 0;
  std::int64_t batch = 0;
  std::int64_t head = 0;
  std::optional<std::string> tables;
  std::vector<std::string> aliases;
  std::optional<std::int64_t> cells;
  std::optional<std::string> svg;
};

std::string run_command(const RunArguments& arguments);
std::string mask_command(const MaskArguments& arguments);
std::string info_command();

}  // namespace flexattn::cli
