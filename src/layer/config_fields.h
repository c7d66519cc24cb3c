#pragma once

// One object of a config.json. It remembers which fields were read, so that one which could change
// attention is never passed over.

#include <cstdint>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"

namespace flexattn::layer {

struct ConfigFile {
  std::string path;
  std::span<const std::string> ignored = {};  // Fields that are not to be refused for being unread.
};

// A reader's `missing` is the value of a field that is left out, as the model's class has it in the
// transformers library. Null is no value.
class ConfigFields {
 public:
  // Both outlive it. `scope` leads the names in errors, as "text_config." does.
  ConfigFields(const io::Json& object, const ConfigFile& file, std::string scope = {});

  // Whether it is there, even as null. This does not count as reading it.
  bool mentions(std::string_view name) const { return object_->find(name) != nullptr; }
  // Lets a field have any value.
  void skip(std::string_view name) { read_.emplace(name); }

  std::optional<double> number(std::string_view name, std::optional<double> missing = {});
  std::optional<std::int64_t> count(std::string_view name, std::optional<std::int64_t> missing = {},
                                    std::int64_t least = 1);
  std::optional<std::string> text(std::string_view name);
  // These three need a value. A number counts as a flag, and null as false, as in Python.
  double positive(std::string_view name, std::optional<double> missing = {});
  std::int64_t size(std::string_view name, std::optional<std::int64_t> missing = {});
  bool flag(std::string_view name, bool missing);

  // Empty if it is left out or null. Otherwise it has `size` items or more.
  std::span<const io::Json> list(std::string_view name, io::Json::Kind kind, std::int64_t size);
  // One without fields if it is left out or null.
  ConfigFields object(std::string_view name);
  // Null if it is left out or null.
  const io::Json* find(std::string_view name, io::Json::Kind kind);
  // Another object of the same file.
  ConfigFields beside(const io::Json& object, std::string_view name) const;
  std::span<const io::Json> members() const { return object_->items; }

  // Each names the field and its value.
  [[noreturn]] void refuse(std::string_view name, std::string_view why) const;
  [[noreturn]] void fail_value(std::string_view name, std::string_view wanted) const;

  // Refuses each unread field that has a value, or only those whose names speak of attention.
  void refuse_unread(std::string_view model_type) const;
  void refuse_unread_of_attention(std::string_view model_type) const;

 private:
  std::string describe(std::string_view name) const;
  void refuse_if_unread(const io::Json& field, std::string_view model_type) const;

  const io::Json* object_;
  const ConfigFile* file_;
  std::string scope_;
  std::set<std::string, std::less<>> read_;
};

}  // namespace flexattn::layer
