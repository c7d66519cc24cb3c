#pragma once

// Describes all that a PyTorch mod can reach, but for its tensors. flexattn/torch/_purity.py says
// which mods have a description, and reads their code.

#include <cstdint>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "python/bindings.h"

namespace flexattn::python {

struct Description {
  void add(std::int64_t word) { text.append(reinterpret_cast<const char*>(&word), sizeof(word)); }
  void add(nb::handle object) { add(reinterpret_cast<std::intptr_t>(object.ptr())); }

  std::string text;
  std::vector<nb::object> tensors;  // Each one once. The text has their numbers.
};

class Describer {
 public:
  // The fields are those of `_purity._Rules`.
  explicit Describer(nb::handle rules);

  // Appends to `description`. Returns whether that is a whole description of what `root` does.
  bool describe(nb::handle root, Description& description);

 private:
  class Walk;
  using Objects = std::unordered_set<const PyObject*>;

  // A number for the code, and what it uses from outside, or None if it may be impure.
  nb::object scanned(nb::handle code, bool is_method);

  nb::object rules_;  // It keeps all that the sets point to alive.
  nb::object scan_;
  nb::object method_of_call_;
  nb::object pure_names_;
  nb::object module_getattr_;
  nb::object builtins_;
  Objects constants_;
  Objects modules_;
  Objects whole_types_;
  Objects plain_lookups_;
  Objects plain_descriptors_;
  nb::object size_type_;
  nb::object device_type_;
  nb::object partial_type_;
  // By a code's address, for functions and for methods: the code, and the result of `scan_`.
  std::unordered_map<const PyObject*, std::pair<nb::object, nb::object>> codes_[2];
};

}  // namespace flexattn::python
