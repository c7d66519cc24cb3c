#pragma once

// The tensors of a file, as the tables of the expressions on a command line.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flexattn/mods.h"
#include "flexattn/safetensors.h"

namespace flexattn::cli {

// Reads only the tensors that an expression names, each once.
class Tables {
 public:
  // `aliases` are NAME=TENSOR, for tensors whose own names an expression cannot spell.
  Tables(std::optional<SafetensorsFile> file, const std::vector<std::string>& aliases);

  MaskMod parse_mask(const std::string& text);
  ScoreMod parse_score(const std::string& text);

 private:
  std::vector<Captured> named_in(const std::string& text);
  template <class Mod>
  Mod parse(const std::string& text, const char* what);

  std::optional<SafetensorsFile> file_;
  std::map<std::string, std::string> aliases_;
  std::map<std::string, Captured> loaded_;
};

}  // namespace flexattn::cli
