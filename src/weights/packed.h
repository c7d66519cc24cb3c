#pragma once

// What a GEMM provider gives FrozenWeight.

#include <cstddef>
#include <cstdint>

#include "flexattn/dtype.h"
#include "flexattn/execution.h"
#include "weights/product.h"

namespace flexattn::weights {

struct Description {
  std::int64_t out_features = 0;
  std::int64_t in_features = 0;
  DType dtype = DType::f32;
  GemmProvider provider = GemmProvider::builtin;
  Isa isa = Isa::portable;
};

// One provider's packed copy of a weight. Every call is safe from many threads at once.
class Packed {
 public:
  explicit Packed(const Description& description) : description_(description) {}
  virtual ~Packed() = default;

  const Description& description() const { return description_; }

  virtual std::size_t bytes() const = 0;
  // The elements that it left out, as they lie in blocks of zeros.
  virtual std::int64_t skipped_elements() const = 0;
  // Writes the row-major f32 [out_features, in_features] values, scales applied.
  virtual void unpack(float* values) const = 0;

  // Enough for any call with at most these rows and threads.
  virtual std::size_t workspace_bytes(std::int64_t rows, int threads) const = 0;
  // `workspace` is aligned to a cache line and holds anything.
  virtual void multiply(const Product& product, std::byte* workspace) const = 0;

 private:
  Description description_;
};

}  // namespace flexattn::weights
