#pragma once

// All that the library uses of oneDNN. A build without it has onednn_absent.cc in place of
// onednn_matmul.cc, so callers need no #ifdef.

#include <compare>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "flexattn/dtype.h"

namespace flexattn::cpu::onednn {

bool available();

// Whether oneDNN will use AMX: the CPU has it, the system grants it to this process, and
// ONEDNN_MAX_CPU_ISA allows it.
bool has_amx();

// oneDNN allocates as it runs, and crashes if some of that fails. So a call that will run products
// on so many threads first calls this, which throws if memory is nearly exhausted.
void check_room_to_run(int threads);

// How B lies in memory.
enum class Layout : std::uint8_t {
  rows,       // [k][n]
  pairs,      // [k / 2][n][2], which AMX's tiles load as it is. For bf16, n = 64 and k % 32 = 0.
  preferred,  // As oneDNN likes. Only Matmul::pack and Matmul::widen know it.
};

// C[m][n] = A[m][k] B[k][n], with float32 sums and results. No size is 0. A and C have no gaps
// between their rows: with gaps, oneDNN 2 leaves its AMX kernels for slower ones.
struct Shape {
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  DType dtype = DType::f32;  // Of A and B: f32 or bf16.
  Layout layout = Layout::rows;

  auto operator<=>(const Shape&) const = default;
};

// One matmul primitive. Every call runs on the calling thread alone, is safe from many threads at
// once, and reports oneDNN's failures as Error. The order of the sums may change with the shape.
class Matmul {
 public:
  // Shared with earlier callers, as making one generates code. Null for a bf16 shape that oneDNN
  // has no kernel for, or only its scalar one; never for f32.
  static std::shared_ptr<const Matmul> find(const Shape& shape);

  virtual ~Matmul() = default;

  // The name of oneDNN's implementation.
  virtual std::string kernel() const = 0;
  virtual std::int64_t b_bytes() const = 0;
  virtual std::int64_t scratch_bytes() const = 0;

  // `scratch` is aligned to a cache line and holds anything, and so may `c`.
  virtual void run(const void* a, const void* b, float* c, std::byte* scratch) const = 0;

  // From and to B as [k][n], for Layout::preferred.
  virtual void pack(const void* rows, void* b) const = 0;
  virtual void widen(const void* b, float* rows) const = 0;
};

}  // namespace flexattn::cpu::onednn
