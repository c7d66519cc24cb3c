#include "io/header.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <limits>
#include <map>
#include <set>
#include <utility>

#include "core/math.h"
#include "io/file.h"

namespace flexattn::io {
namespace {

constexpr const char* kMetadataKey = "__metadata__";

struct Spelling {
  DType dtype;
  std::string_view text;
};

constexpr auto kSpellings = std::to_array<Spelling>({
    {DType::f32, "F32"},
    {DType::bf16, "BF16"},
    {DType::f16, "F16"},
    {DType::f64, "F64"},
    {DType::boolean, "BOOL"},
    {DType::i8, "I8"},
    {DType::i16, "I16"},
    {DType::i32, "I32"},
    {DType::i64, "I64"},
    {DType::u8, "U8"},
    {DType::u16, "U16"},
    {DType::u32, "U32"},
    {DType::fp8_e4m3, "F8_E4M3"},
});

// Negative if it overflows.
std::int64_t bytes_needed(DType dtype, const std::vector<std::int64_t>& sizes) {
  if (std::ranges::count(sizes, 0) > 0) {
    return 0;
  }
  auto bytes = static_cast<std::int64_t>(size_of(dtype));
  for (const std::int64_t size : sizes) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      return -1;
    }
  }
  return bytes;
}

// Reads the header event by event. A parsed tree would have dropped duplicate keys, and would be
// built in full before a fault at its start was seen. Offsets are left relative to the data.
class HeaderReader final : public nlohmann::json_sax<nlohmann::json> {
 public:
  HeaderReader(Header& header, const std::string& path) : header_(header), path_(path) {}

  bool start_object(std::size_t /*elements*/) override {
    const Slot here = slot();
    return enter(here == Slot::root || here == Slot::entry || here == Slot::ignored);
  }
  bool start_array(std::size_t /*elements*/) override {
    return enter(slot() == Slot::list || slot() == Slot::ignored);
  }
  bool end_object() override {
    if (--depth_ == 1 && !in_metadata()) {
      finish_tensor();
    }
    return true;
  }
  bool end_array() override {
    --depth_;
    return true;
  }

  bool key(std::string& text) override {
    if (depth_ == 1) {
      tensor_ = {.name = std::move(text)};
      offsets_.clear();
      fields_.clear();
      if (!names_.insert(tensor_.name).second) {
        fail_file(path_, "the header lists ", quote(tensor_.name), " twice");
      }
    } else if (depth_ == 2) {
      field_ = std::move(text);
      if (!fields_.insert(field_).second) {
        fail_entry("has ", quote(field_), " twice");
      }
    }
    return true;
  }

  bool string(std::string& text) override {
    if (slot() != Slot::text) {
      return other_value();
    }
    (in_metadata() ? header_.metadata[field_] : tensor_.stored_dtype) = std::move(text);
    return true;
  }
  bool number_unsigned(std::uint64_t value) override {
    if (slot() != Slot::count || !std::in_range<std::int64_t>(value)) {
      return other_value();
    }
    (field_ == "shape" ? tensor_.sizes : offsets_).push_back(static_cast<std::int64_t>(value));
    return true;
  }
  bool null() override { return (slot() == Slot::entry && in_metadata()) || other_value(); }
  bool boolean(bool /*value*/) override { return other_value(); }
  bool number_integer(std::int64_t /*value*/) override { return other_value(); }
  bool number_float(double /*value*/, const std::string& /*text*/) override {
    return other_value();
  }
  bool binary(nlohmann::json::binary_t& /*value*/) override { return other_value(); }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const nlohmann::json::exception& /*error*/) override {
    fail_file(path_, "the header is not valid JSON, at its byte ", position);
  }

 private:
  // What the next value must be. Fields that the format does not define are ignored.
  enum class Slot { root, entry, text, list, count, ignored };

  bool in_metadata() const { return tensor_.name == kMetadataKey; }

  Slot slot() const {
    if (depth_ < 2) {
      return depth_ == 0 ? Slot::root : Slot::entry;
    }
    if (in_metadata() || field_ == "dtype") {
      return Slot::text;
    }
    if (field_ == "shape" || field_ == "data_offsets") {
      return depth_ == 2 ? Slot::list : Slot::count;
    }
    return Slot::ignored;
  }

  bool enter(bool allowed) {
    constexpr int kMaxDepth = 16;
    if (!allowed) {
      fail_value();
    }
    if (++depth_ > kMaxDepth) {
      fail_entry("nests deeper than ", kMaxDepth, " levels");
    }
    return true;
  }

  bool other_value() const {
    if (slot() != Slot::ignored) {
      fail_value();
    }
    return true;
  }

  template <class... Parts>
  [[noreturn]] void fail_entry(const Parts&... parts) const {
    fail_file(path_, in_metadata() ? "the metadata" : "tensor " + quote(tensor_.name), " ",
              parts...);
  }

  [[noreturn]] void fail_value() const {
    switch (slot()) {
      case Slot::root:
        fail_file(path_, "the header is not a JSON object");
      case Slot::entry:
        fail_entry("is not a JSON object");
      case Slot::text:
        fail_entry("needs a string for ", quote(field_));
      default:
        fail_entry("needs a list of integers from 0 to 2^63 - 1 for ", quote(field_));
    }
  }

  void finish_tensor() {
    for (const char* field : {"dtype", "shape", "data_offsets"}) {
      if (!fields_.contains(field)) {
        fail_entry("has no ", quote(field));
      }
    }
    if (offsets_.size() != 2) {
      fail_entry("has ", offsets_.size(), " data offsets, not 2");
    }
    if (offsets_[0] > offsets_[1]) {
      fail_entry("starts at data byte ", offsets_[0], ", after its end at ", offsets_[1]);
    }
    tensor_.offset = offsets_[0];
    tensor_.bytes = offsets_[1] - offsets_[0];

    const auto* known = std::ranges::find(kSpellings, tensor_.stored_dtype, &Spelling::text);
    if (known != kSpellings.end()) {
      tensor_.dtype = known->dtype;
      const std::int64_t needed = bytes_needed(known->dtype, tensor_.sizes);
      if (needed != tensor_.bytes) {
        fail_entry("has ", tensor_.bytes, " bytes, but its dtype and shape need ",
                   needed < 0 ? "2^63 or more" : concat(needed));
      }
    }
    header_.tensors.push_back(std::exchange(tensor_, {}));
  }

  Header& header_;
  const std::string& path_;
  std::set<std::string> names_;
  int depth_ = 0;

  // The entry being read.
  StoredTensor tensor_;
  std::vector<std::int64_t> offsets_;
  std::set<std::string> fields_;
  std::string field_;
};

void check_coverage(std::vector<StoredTensor>& tensors, std::int64_t data_bytes,
                    const std::string& path) {
  std::ranges::sort(tensors, {},
                    [](const StoredTensor& t) { return std::pair(t.offset, t.bytes); });
  std::int64_t end = 0;
  std::string_view previous;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset < end) {
      fail_file(path, "tensors ", quote(previous), " and ", quote(tensor.name),
                " overlap at data byte ", tensor.offset);
    }
    if (tensor.offset > end) {
      fail_file(path, "data bytes ", end, " to ", tensor.offset, ", before tensor ",
                quote(tensor.name), ", belong to no tensor");
    }
    end += tensor.bytes;
    previous = tensor.name;
  }
  if (end != data_bytes) {
    fail_file(path, end > data_bytes ? "is truncated" : "is too long", ": its header describes ",
              end, " bytes of data, but it holds ", data_bytes);
  }
}

std::string json_string(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::type_error& error) {
    fail(ErrorCode::invalid_argument, "tensor names and metadata must be UTF-8: ", error.what());
  }
}

template <class... Parts>
void add_item(std::string& list, const Parts&... item) {
  list += concat(list.empty() ? "" : ",", item...);
}

}  // namespace

Header parse_header(std::string_view json, std::int64_t file_bytes, const std::string& path) {
  // The parser would take a zero byte for the end of the text.
  if (const std::size_t zero = json.find('\0'); zero != std::string_view::npos) {
    fail_file(path, "the header is not valid JSON, at its byte ", zero + 1);
  }
  Header header;
  HeaderReader reader(header, path);
  nlohmann::json::sax_parse(json, &reader);

  const std::int64_t data_start = kLengthBytes + std::ssize(json);
  check_coverage(header.tensors, file_bytes - data_start, path);
  for (StoredTensor& tensor : header.tensors) {
    tensor.offset += data_start;
  }
  std::ranges::sort(header.tensors, {}, &StoredTensor::name);
  return header;
}

// Not as a tree: its destructor allocates, and so would end the process if memory were short.
std::string format_header(const Header& header) {
  std::map<std::string_view, std::string> entries;
  for (const auto& [key, value] : header.metadata) {
    add_item(entries[kMetadataKey], json_string(key), ":", json_string(value));
  }
  std::int64_t offset = 0;
  for (const StoredTensor& tensor : header.tensors) {
    require(tensor.name != kMetadataKey, "a tensor cannot be named ", kMetadataKey);
    const auto* known = std::ranges::find(kSpellings, *tensor.dtype, &Spelling::dtype);
    require(known != kSpellings.end(), "safetensors files cannot hold ", *tensor.dtype);
    if (tensor.bytes > std::numeric_limits<std::int64_t>::max() - offset) {
      fail(ErrorCode::limit_exceeded, "the tensors hold 2^63 bytes or more");
    }
    std::string shape;
    for (const std::int64_t size : tensor.sizes) {
      add_item(shape, size);
    }
    entries[tensor.name] = concat(R"("data_offsets":[)", offset, ",", offset + tensor.bytes,
                                  R"(],"dtype":")", known->text, R"(","shape":[)", shape, "]");
    offset += tensor.bytes;
  }
  std::string members;
  for (const auto& [name, fields] : entries) {
    add_item(members, json_string(name), ":{", fields, "}");
  }
  std::string text = concat("{", members, "}");
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  return text;
}

std::string why_unreadable(const StoredTensor& tensor) {
  if (!tensor.dtype) {
    return concat("tensor ", quote(tensor.name), " has the unsupported dtype ",
                  quote(tensor.stored_dtype));
  }
  return std::ssize(tensor.sizes) > kMaxRank
             ? concat("tensor ", quote(tensor.name), " has ", tensor.sizes.size(),
                      " dimensions, and the limit is ", kMaxRank)
             : "";
}

std::string some_names(std::span<const StoredTensor> tensors) {
  std::vector<std::string> names(tensors.size());
  std::ranges::transform(tensors, names.begin(), &StoredTensor::name);
  return quote_some(names);
}

}  // namespace flexattn::io
