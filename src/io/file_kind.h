#pragma once

// Recognizes the files that people have in place of the one that is needed.

#include <string_view>

#include "io/file.h"

namespace flexattn::io {

// Throws an error that says what the file is, if it is empty or starts as a well-known format does.
// `wanted` names the format that it should have.
void refuse_known_formats(const InputFile& file, std::string_view wanted);

// Whether it starts as the text of a JSON object does.
bool starts_as_json(const InputFile& file);

}  // namespace flexattn::io
