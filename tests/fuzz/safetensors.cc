// A file either is refused, or gives exactly its bytes, and then survives saving and loading.

#include "flexattn/safetensors.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "core/check.h"
#include "fuzz/target.h"
#include "io/scratch_folder.h"

namespace flexattn::fuzz {
namespace {

constexpr std::size_t kLengthBytes = 8;

// A header that is right but for a few numbers and names.
std::string derive_header(Choices choices) {
  std::string text = choices.one_in(2) ? R"({"__metadata__":{"\ud83d\ude00":"\"\\\t"})" : "{";
  std::uint64_t end = 0;
  const auto number = [&](std::uint64_t right) {
    return std::to_string(choices.one_in(32) ? choices.pick<std::uint64_t>(
                                                   {0, right + 1, right - 1, 1ULL << 32, 1ULL << 56,
                                                    1ULL << 62, (1ULL << 63) - 1, 1ULL << 63})
                                             : right);
  };
  for (int i = 0; i < 6 && !choices.empty(); ++i) {
    auto [dtype, bytes] = choices.pick<std::pair<const char*, std::uint64_t>>({{"F32", 4},
                                                                               {"BF16", 2},
                                                                               {"F16", 2},
                                                                               {"F64", 8},
                                                                               {"BOOL", 1},
                                                                               {"I8", 1},
                                                                               {"I16", 2},
                                                                               {"I32", 4},
                                                                               {"I64", 8},
                                                                               {"U8", 1},
                                                                               {"U16", 2},
                                                                               {"U32", 4},
                                                                               {"F8_E4M3", 1},
                                                                               {"U64", 8}});
    std::string shape;
    for (int rank = choices.pick({1, 2, 0, 3, 8, 9}); rank > 0; --rank) {
      const std::uint64_t size = choices.pick({1, 1, 1, 2, 3, 0});
      shape += number(size) + (rank > 1 ? "," : "");
      bytes *= size;
    }
    text += concat(text.size() > 1 ? ",\"" : "\"",
                   choices.pick<const char*>({"a", "", "\\u0000", "\\n", "\xc3\xa9", "\\u202e"}));
    text += concat(number(i), R"(":{"dtype":")", dtype, R"(","shape":[)", shape);
    text += R"(],"data_offsets":[)" + number(end);
    text += "," + number(end += bytes) + "]}";
  }
  return text + "}";
}

// A mutation of a file would hardly ever leave its lengths right. So an input that starts with a
// brace is a header alone, and gets its length and the data that it seems to describe. One that
// starts with `$` holds the choices of such a header.
std::string file_of(std::string_view input) {
  std::string text =
      input.starts_with('$') ? derive_header(Choices(input.substr(1))) : std::string(input);
  if (!text.starts_with('{')) {
    return text;
  }
  std::size_t data_bytes = 0;
  for (std::size_t at = text.find("offsets"); at < text.size(); at = text.find("offsets", at + 1)) {
    const std::size_t comma = std::min(text.find(',', at), text.size() - 1);
    data_bytes = std::max<std::size_t>(data_bytes, std::strtoull(&text[comma + 1], nullptr, 10));
  }
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text +
         random_seed(0, 1 + static_cast<int>(data_bytes % 4096), length).substr(1);
}

std::string_view bytes_of(const Tensor& tensor) {
  return {static_cast<const char*>(tensor.data()), tensor.numel() * size_of(tensor.dtype())};
}

void check_refusal(const Error& error) {
  expect(error.code() == ErrorCode::bad_file || error.code() == ErrorCode::limit_exceeded ||
             error.code() == ErrorCode::unsupported,
         "a reader's error has the wrong code:", error.what());
  expect_readable(error.what());
}

void check_layout(const SafetensorsFile& file, const std::string& bytes) {
  std::int64_t header_bytes = 0;
  std::memcpy(&header_bytes, bytes.data(), kLengthBytes);
  const std::int64_t data_start = std::int64_t{kLengthBytes} + header_bytes;
  std::vector<int> owners(bytes.size());
  for (const StoredTensor& stored : file.tensors()) {
    expect(stored.offset >= data_start && stored.bytes >= 0 &&
               stored.bytes <= std::ssize(bytes) - stored.offset,
           "a tensor lies outside the data:", stored.name);
    expect(file.find(stored.name) == &stored, "a name does not find its tensor:", stored.name);
    for (std::int64_t i = 0; i < stored.bytes; ++i) {
      ++owners[stored.offset + i];
    }
  }
  expect(std::all_of(owners.begin() + data_start, owners.end(), [](int n) { return n == 1; }),
         "a byte of the data is in no tensor, or in two");
}

std::map<std::string, Tensor> read_all(const SafetensorsFile& file, const std::string& bytes) {
  std::map<std::string, Tensor> tensors;
  for (const StoredTensor& stored : file.tensors()) {
    try {
      const Tensor tensor = file.read(stored.name);
      std::string expected = bytes.substr(stored.offset, stored.bytes);
      if (tensor.dtype() == DType::boolean) {
        std::ranges::replace_if(expected, [](char c) { return c != 0; }, 1);
      }
      expect(tensor.dtype() == stored.dtype && std::ranges::equal(tensor.sizes(), stored.sizes) &&
                 bytes_of(tensor) == expected,
             "a tensor is not what the file holds:", stored.name);
      tensors[stored.name] = tensor;
    } catch (const Error& error) {
      check_refusal(error);
      expect(!stored.dtype || std::ssize(stored.sizes) > kMaxRank || stored.bytes == 0,
             "an ordinary tensor cannot be read:", error.what());
    }
    count("reading a tensor", tensors.contains(stored.name));
  }
  return tensors;
}

const test::ScratchFolder& scratch() {
  static const test::ScratchFolder folder;
  return folder;
}

void run(std::string_view input) {
  const test::ScratchFolder& folder = scratch();
  const std::string bytes = file_of(input);
  std::optional<SafetensorsFile> file;
  try {
    file = SafetensorsFile::open(folder.write("input", bytes));
  } catch (const Error& error) {
    check_refusal(error);
  }
  count("opening a file", file.has_value());
  if (!file) {
    return;
  }
  check_layout(*file, bytes);
  const std::map<std::string, Tensor> tensors = read_all(*file, bytes);

  save_safetensors(folder.path("saved"), tensors, file->metadata());
  const SafetensorsFile saved = SafetensorsFile::open(folder.path("saved"));
  expect(saved.metadata() == file->metadata() && saved.tensors().size() == tensors.size(),
         "saving changed the metadata or the number of tensors");
  for (const auto& [name, tensor] : tensors) {
    const Tensor again = saved.read(name);
    expect(again.dtype() == tensor.dtype() && again.sizes() == tensor.sizes() &&
               bytes_of(again) == bytes_of(tensor),
           "saving changed", name);
  }
}

}  // namespace

const std::string& weights_file() {
  static const std::string path = scratch().write(
      "weights", file_of(R"({"c":{"dtype":"I8","shape":[4,9],"data_offsets":[0,36]},)"
                         R"("c.scales":{"dtype":"F32","shape":[4],"data_offsets":[36,52]}})"));
  return path;
}

Target safetensors_target() {
  Target target{
      "safetensors",
      run,
      {R"({"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]}})",
       R"({"__metadata__":{"k":"\u00e9\n"},"":{"dtype":"BOOL","shape":[],"data_offsets":[0,1]}}  )",
       (R"({"b":{"dtype":"BF16","shape":[4],"data_offsets":[8,16],"x":[{"y":null},1.5,true]},)"
        R"("a\u0000":{"shape":[1],"data_offsets":[0,8],"dtype":"I64"},"__metadata__":null})"),
       (R"({"e":{"dtype":"U8","shape":[0,4294967296,4294967296],"data_offsets":[0,0]},)"
        R"("f":{"dtype":"F8_E5M2","shape":[3],"data_offsets":[0,3]}})"),
       R"({"r":{"dtype":"I16","shape":[1,1,1,1,1,1,1,1,2],"data_offsets":[0,4]}})"},
      split_words(R"({ } [ ] : , " {} [] null true -1 0, 1, 1e3 \u0000 \ud800 \udc00 \u202e )"
                  R"("__metadata__" "dtype" "shape" "data_offsets" F32 BF16 F16 F64 BOOL I8 I16 )"
                  R"(I32 I64 U8 U16 U32 U64 F8_E4M3 4294967296 72057594037927936 )"
                  R"(9223372036854775807 18446744073709551615 )"
                  R"("z":{"dtype":"I8","shape":[0],"data_offsets":[0,0]},)")};
  target.seeds.push_back(file_of(target.seeds[0]));
  target.seeds.push_back(file_of(target.seeds[2]));
  for (int i = 0; i < 8; ++i) {
    target.seeds.push_back(random_seed('$', 8 + 6 * i, i));
  }
  return target;
}

}  // namespace flexattn::fuzz
