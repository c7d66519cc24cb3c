#include "flexattn/safetensors.h"

#include <algorithm>
#include <bit>
#include <filesystem>

#include "core/blocks.h"
#include "core/check.h"
#include "io/checkpoint.h"
#include "io/file.h"
#include "io/file_kind.h"
#include "io/header.h"

namespace flexattn {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

io::Header read_header(const io::InputFile& file) {
  std::uint64_t length = 0;
  file.read(0, &length, std::min(file.size(), io::kLengthBytes));
  if (length == 0 || std::cmp_greater(length, file.size() - io::kLengthBytes)) {
    // A header is a JSON object, and the first bytes of its length can be anything.
    if (length <= kMaxSafetensorsHeaderBytes && file.head(io::kLengthBytes + 1).ends_with('{')) {
      io::fail_file(file.path(), "is truncated: it has ", file.size(),
                    " bytes, but announces a header of ", length);
    }
    io::refuse_known_formats(file, "a safetensors file");
    io::fail_file(file.path(), file.size() <= io::kLengthBytes ? "is truncated, or " : "is ",
                  "no safetensors file: it has ", file.size(), " bytes, and starts with ",
                  io::quote(file.head(32)));
  }
  if (std::cmp_greater(length, kMaxSafetensorsHeaderBytes)) {
    fail(ErrorCode::limit_exceeded, io::printable(file.path()), ": its header has ", length,
         " bytes, and the limit is ", kMaxSafetensorsHeaderBytes);
  }
  std::string json(length, '\0');
  file.read(io::kLengthBytes, json.data(), std::ssize(json));
  return io::parse_header(json, file.size(), file.path());
}

const StoredTensor& stored_in(const SafetensorsFile& file, std::string_view name) {
  const StoredTensor* stored = file.find(name);
  if (stored == nullptr) {
    io::fail_file(file.path(), "has no tensor ", io::quote(name), "; it has ",
                  io::some_names(file.tensors()));
  }
  return *stored;
}

// Wider elements come first, so that each tensor is aligned for readers that map the file.
std::vector<StoredTensor> lay_out(const std::map<std::string, Tensor>& tensors) {
  std::vector<StoredTensor> stored;
  for (const auto& [name, tensor] : tensors) {
    require(tensor.defined(), "tensor ", io::quote(name), " is not defined");
    require(tensor.device().type == DeviceType::cpu, "only host tensors can be saved, but ",
            io::quote(name), " is on ", tensor.device());
    require(!has_blocks(tensor.dtype()), "safetensors has no dtype ", tensor.dtype(), ", which ",
            io::quote(name), " has");
    stored.push_back(
        {.name = name,
         .dtype = tensor.dtype(),
         .sizes = {tensor.sizes().begin(), tensor.sizes().end()},
         .bytes = tensor.numel() * static_cast<std::int64_t>(size_of(tensor.dtype()))});
  }
  std::ranges::stable_sort(stored, std::greater(),
                           [](const StoredTensor& tensor) { return size_of(*tensor.dtype); });
  return stored;
}

}  // namespace

struct SafetensorsFile::State {
  explicit State(const std::string& given) : path(io::entry_file(given)) {
    auto entry = std::make_unique<io::InputFile>(path);
    std::error_code no_current_folder;
    folder = std::filesystem::absolute(path, no_current_folder).parent_path();
    if (io::starts_as_json(*entry)) {
      add_shards(io::read_index(*entry));
    } else {
      header = read_header(*entry);
      paths = {path};
      files.push_back(std::move(entry));
    }
  }

  // A shard's tensors that the index leaves out count too, as in the transformers library.
  void add_shards(const io::ShardIndex& index) {
    paths = index.shards;
    for (const std::string& shard : paths) {
      const int number = static_cast<int>(files.size());
      io::Header part = read_header(*files.emplace_back(std::make_unique<io::InputFile>(shard)));
      header.metadata.merge(part.metadata);
      for (StoredTensor& tensor : part.tensors) {
        const auto listed = index.shard_of.find(tensor.name);
        if (listed == index.shard_of.end() || listed->second == number) {
          tensor.file = number;
          header.tensors.push_back(std::move(tensor));
        }
      }
    }
    std::ranges::sort(header.tensors, {}, &StoredTensor::name);
    const auto twice = std::ranges::adjacent_find(header.tensors, {}, &StoredTensor::name);
    if (twice != header.tensors.end()) {
      io::fail_file(path, "does not list ", io::quote(twice->name), ", which is in both ",
                    io::quote(paths[twice[0].file]), " and ", io::quote(paths[twice[1].file]));
    }
    for (const auto& [name, shard] : index.shard_of) {
      if (!std::ranges::binary_search(header.tensors, name, {}, &StoredTensor::name)) {
        io::fail_file(paths[shard], "has no tensor ", io::quote(name), ", which ",
                      io::printable(path), " puts there");
      }
    }
  }

  std::string path;
  std::string folder;
  std::vector<std::string> paths;
  std::vector<std::unique_ptr<io::InputFile>> files;
  io::Header header;
};

SafetensorsFile SafetensorsFile::open(const std::string& path) {
  return guarded([&] { return SafetensorsFile(std::make_shared<const State>(path)); });
}

const std::string& SafetensorsFile::path() const { return state_->path; }

const std::string& SafetensorsFile::folder() const { return state_->folder; }

std::span<const std::string> SafetensorsFile::files() const { return state_->paths; }

const SafetensorsMetadata& SafetensorsFile::metadata() const { return state_->header.metadata; }

std::span<const StoredTensor> SafetensorsFile::tensors() const { return state_->header.tensors; }

const StoredTensor* SafetensorsFile::find(std::string_view name) const {
  const auto all = tensors();
  const auto found = std::ranges::lower_bound(all, name, std::less(), &StoredTensor::name);
  return found != all.end() && found->name == name ? &*found : nullptr;
}

Tensor SafetensorsFile::read_bytes(std::string_view name) const {
  return guarded([&] {
    const StoredTensor& stored = stored_in(*this, name);
    Tensor bytes = Tensor::empty(DType::u8, {stored.bytes});
    state_->files[stored.file]->read(stored.offset, bytes.mutable_data(), stored.bytes);
    return bytes;
  });
}

Tensor SafetensorsFile::read(std::string_view name) const {
  return guarded([&] {
    const StoredTensor& stored = stored_in(*this, name);
    if (const std::string obstacle = io::why_unreadable(stored); !obstacle.empty()) {
      fail(stored.dtype ? ErrorCode::limit_exceeded : ErrorCode::unsupported,
           io::printable(files()[stored.file]), ": ", obstacle);
    }
    Tensor tensor = Tensor::empty(*stored.dtype, stored.sizes);
    auto* data = static_cast<std::uint8_t*>(tensor.mutable_data());
    state_->files[stored.file]->read(stored.offset, data, stored.bytes);
    if (tensor.dtype() == DType::boolean) {
      // A C++ bool that holds any other byte is undefined.
      std::replace_if(data, data + stored.bytes, [](std::uint8_t byte) { return byte > 1; }, 1);
    }
    return tensor;
  });
}

void save_safetensors(const std::string& path, const std::map<std::string, Tensor>& tensors,
                      const SafetensorsMetadata& metadata) {
  guarded([&] {
    const io::Header header = {lay_out(tensors), metadata};
    const std::string json = io::format_header(header);
    const std::int64_t length = std::ssize(json);
    if (length > kMaxSafetensorsHeaderBytes) {
      fail(ErrorCode::limit_exceeded, io::printable(path), ": its header would have ", length,
           " bytes, and the limit is ", kMaxSafetensorsHeaderBytes);
    }

    io::OutputFile file(path);
    file.write({reinterpret_cast<const char*>(&length), io::kLengthBytes});
    file.write(json);
    for (const StoredTensor& stored : header.tensors) {
      const Tensor& tensor = tensors.at(stored.name);
      const Tensor dense = tensor.is_contiguous() ? tensor : tensor.to(tensor.dtype());
      file.write({static_cast<const char*>(dense.data()), static_cast<std::size_t>(stored.bytes)});
    }
    file.commit();
  });
}

}  // namespace flexattn
