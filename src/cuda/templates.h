#pragma once

#include <span>

namespace flexattn::cuda {

// A file of templates/cuda, as the build embedded it.
struct Template {
  const char* name;  // Such as "mod_ops.cuh".
  const char* text;
};

std::span<const Template> templates();

}  // namespace flexattn::cuda
