#include "io/json.h"

#include <nlohmann/json.hpp>

#include <utility>

#include "io/file_kind.h"

namespace flexattn::io {
namespace {

constexpr std::int64_t kMaxBytes = 100'000'000;
// It bounds the recursion of a tree's destructor.
constexpr std::size_t kMaxDepth = 32;

class TreeBuilder final : public nlohmann::json_sax<nlohmann::json> {
 public:
  explicit TreeBuilder(const std::string& path) : path_(path) {}

  Json take() { return std::move(open_[0].items.at(0)); }

  bool null() override { return add({}); }
  bool boolean(bool value) override { return add({Json::Kind::boolean, value ? 1.0 : 0.0}); }
  bool number_integer(std::int64_t value) override { return number(static_cast<double>(value)); }
  bool number_unsigned(std::uint64_t value) override { return number(static_cast<double>(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return number(value); }
  bool string(std::string& text) override {
    return add({.kind = Json::Kind::text, .text = std::move(text)});
  }
  bool binary(nlohmann::json::binary_t& /*value*/) override { return null(); }
  bool key(std::string& text) override {
    key_ = std::move(text);
    return true;
  }
  bool start_object(std::size_t /*elements*/) override { return enter(Json::Kind::object); }
  bool start_array(std::size_t /*elements*/) override { return enter(Json::Kind::list); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const nlohmann::json::exception& error) override {
    constexpr std::size_t kLongest = 200;
    const std::string_view message = error.what();
    fail_file(path_, "is not valid JSON in UTF-8:",
              printable(message.substr(message.find(']') + 1, kLongest)));
  }

 private:
  bool number(double value) { return add({Json::Kind::number, value}); }

  bool add(Json value) {
    value.key = std::exchange(key_, {});
    open_.back().items.push_back(std::move(value));
    return true;
  }

  bool enter(Json::Kind kind) {
    if (open_.size() > kMaxDepth) {
      fail_file(path_, "nests deeper than ", kMaxDepth, " levels");
    }
    open_.push_back({.kind = kind, .key = std::exchange(key_, {})});
    return true;
  }

  bool leave() {
    open_[open_.size() - 2].items.push_back(std::move(open_.back()));
    open_.pop_back();
    return true;
  }

  const std::string& path_;
  std::vector<Json> open_ = std::vector<Json>(1);  // The first receives the root.
  std::string key_;
};

}  // namespace

const Json* Json::find(std::string_view name) const {
  for (auto item = items.rbegin(); kind == Kind::object && item != items.rend(); ++item) {
    if (item->key == name) {
      return &*item;
    }
  }
  return nullptr;
}

std::string to_string(const Json& value) {
  switch (value.kind) {
    case Json::Kind::boolean:
      return value.number != 0 ? "true" : "false";
    case Json::Kind::number:
      return format_number(value.number);
    case Json::Kind::text:
      return quote(value.text);
    case Json::Kind::list:
      return concat("a list of ", value.items.size());
    case Json::Kind::object:
      return "an object";
    default:
      return "null";
  }
}

Json read_json(const InputFile& file) {
  refuse_known_formats(file, "JSON in UTF-8");
  if (file.size() > kMaxBytes) {
    fail(ErrorCode::limit_exceeded, printable(file.path()), ": it has ", file.size(),
         " bytes, and the limit for JSON is ", kMaxBytes);
  }
  TreeBuilder builder(file.path());
  nlohmann::json::sax_parse(file.head(file.size()), &builder);
  Json root = builder.take();
  if (root.kind != Json::Kind::object) {
    fail_file(file.path(), "must hold a JSON object, but holds ", root);
  }
  return root;
}

}  // namespace flexattn::io
