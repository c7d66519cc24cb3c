#pragma once

// The JSON files of a checkpoint, as trees.

#include <string>
#include <string_view>
#include <vector>

#include "io/file.h"

namespace flexattn::io {

// Freeing the JSON library's own tree allocates, and so would end the process if memory were short.
struct Json {
  enum class Kind { null, boolean, number, text, list, object };

  Kind kind = Kind::null;
  double number = 0;  // Of a boolean, 0 or 1.
  std::string text = {};
  std::vector<Json> items = {};  // Of a list or an object.
  std::string key = {};          // Its name in the object that holds it.

  // The last member of that name, as in Python, or null.
  const Json* find(std::string_view name) const;
};

// A short form for errors, such as `4096`, `'yarn'` or `a list`.
std::string to_string(const Json& value);

// The file must hold one object.
Json read_json(const InputFile& file);

}  // namespace flexattn::io
