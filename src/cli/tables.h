#pragma once

// The tensors of a file, as the tables of the expressions on a command line.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flexattn/mods.h"
#include "flexattn/safetensors.h"

namespace flexattn::cli {

// Throws if writing to `output` would replace the file, or its index or one of its shards.
void require_no_input(const SafetensorsFile& input, const std::string& output);

// Reads only the tensors that an expression names, each once.
class Tables {
 public:
  // `aliases` are NAME=TENSOR, for tensors whose own names an expression cannot spell.
  Tables(std::optional<SafetensorsFile> file, const std::vector<std::string>& aliases);

  MaskMod parse_mask(const std::string& text);
  // Refuses a condition, which is meant as a mask and would hide nothing.
  ScoreMod parse_score(const std::string& text);

 private:
  std::vector<Captured> named_in(const std::string& text);
  bool is_condition(const std::string& score);
  template <class Mod>
  Mod parse(const std::string& text, const char* what);

  std::optional<SafetensorsFile> file_;
  std::map<std::string, std::string> aliases_;
  std::map<std::string, Captured> loaded_;
};

}  // namespace flexattn::cli
