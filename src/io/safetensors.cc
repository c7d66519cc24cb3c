#include "flexattn/safetensors.h"

#include <algorithm>
#include <bit>

#include "core/check.h"
#include "io/file.h"
#include "io/header.h"

namespace flexattn {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

io::Header read_header(const io::InputFile& file) {
  if (file.size() < io::kLengthBytes) {
    io::fail_file(file.path(), "is truncated, or no safetensors file: it has only ", file.size(),
                  " bytes");
  }
  std::uint64_t length = 0;
  file.read(0, &length, io::kLengthBytes);
  if (std::cmp_greater(length, file.size() - io::kLengthBytes)) {
    io::fail_file(file.path(), "is truncated, or no safetensors file: it has ", file.size(),
                  " bytes, but announces a header of ", length);
  }
  if (std::cmp_greater(length, kMaxSafetensorsHeaderBytes)) {
    fail(ErrorCode::limit_exceeded, io::printable(file.path()), ": its header has ", length,
         " bytes, and the limit is ", kMaxSafetensorsHeaderBytes);
  }
  std::string json(length, '\0');
  file.read(io::kLengthBytes, json.data(), std::ssize(json));
  return io::parse_header(json, file.size(), file.path());
}

// Wider elements come first, so that each tensor is aligned for readers that map the file.
std::vector<StoredTensor> lay_out(const std::map<std::string, Tensor>& tensors) {
  std::vector<StoredTensor> stored;
  for (const auto& [name, tensor] : tensors) {
    require(tensor.defined(), "tensor ", io::quote(name), " is not defined");
    require(tensor.device().type == DeviceType::cpu, "only host tensors can be saved, but ",
            io::quote(name), " is on ", tensor.device());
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
  explicit State(const std::string& path) : file(path), header(read_header(file)) {}

  io::InputFile file;
  io::Header header;
};

SafetensorsFile SafetensorsFile::open(const std::string& path) {
  return guarded([&] { return SafetensorsFile(std::make_shared<const State>(path)); });
}

const std::string& SafetensorsFile::path() const { return state_->file.path(); }

const SafetensorsMetadata& SafetensorsFile::metadata() const { return state_->header.metadata; }

std::span<const StoredTensor> SafetensorsFile::tensors() const { return state_->header.tensors; }

const StoredTensor* SafetensorsFile::find(std::string_view name) const {
  const auto all = tensors();
  const auto found = std::ranges::lower_bound(all, name, std::less(), &StoredTensor::name);
  return found != all.end() && found->name == name ? &*found : nullptr;
}

Tensor SafetensorsFile::read(std::string_view name) const {
  return guarded([&] {
    const StoredTensor* stored = find(name);
    if (stored == nullptr) {
      io::fail_file(path(), "has no tensor ", io::quote(name), "; it has ",
                    io::some_names(tensors()));
    }
    if (!stored->dtype) {
      fail(ErrorCode::unsupported, io::printable(path()), ": tensor ", io::quote(name),
           " has the unsupported dtype ", io::quote(stored->stored_dtype));
    }
    if (std::ssize(stored->sizes) > kMaxRank) {
      fail(ErrorCode::limit_exceeded, io::printable(path()), ": tensor ", io::quote(name), " has ",
           stored->sizes.size(), " dimensions, and the limit is ", kMaxRank);
    }
    Tensor tensor = Tensor::empty(*stored->dtype, stored->sizes);
    auto* data = static_cast<std::uint8_t*>(tensor.mutable_data());
    state_->file.read(stored->offset, data, stored->bytes);
    if (tensor.dtype() == DType::boolean) {
      // A C++ bool that holds any other byte is undefined.
      std::replace_if(data, data + stored->bytes, [](std::uint8_t byte) { return byte > 1; }, 1);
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
