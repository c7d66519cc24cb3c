#pragma once

// Writes a mod's graph as CUDA C++. Executors use it through cuda/mod.h.
//
// The text includes "mod_ops.cuh" and defines one struct in the global namespace, `ScoreMod` or
// `MaskMod`. A kernel takes it by value, as `const __grid_constant__ ScoreMod score_mod`, and
// passes it on by reference, so that its fields stay in constant memory:
//
//   struct alignas(8) ScoreMod {
//     using Index = int;                       // Or long long, if the positions need it.
//     static constexpr bool kDefined = true;   // False if the call has no such mod.
//     ...fields...
//     float value(float score, Index b, Index h, Index q, Index kv) const;
//     int fault(float score, Index b, Index h, Index q, Index kv) const;
//   };
//   struct alignas(8) MaskMod {
//     ...the same constants...
//     bool value(Index b, Index h, Index q, Index kv) const;
//     int fault(Index b, Index h, Index q, Index kv) const;
//   };
//
// - `score` is q.k * scale, in natural units. `h`, `q` and `kv` are what mods see, with offsets.
// - Without a mod, value() returns `score`, or true.
// - Both functions are safe at any position, such as a tile's padding: nothing outside a table is
//   read. Their results count only at the call's own positions.
// - They are inlined straight-line code, but for `dot` and the slow paths of math functions. Call
//   them in unrolled loops, and the compiler shares what depends on the query or the key alone.
// - fault() is 0 or a positive status (see plan/status.h). Where the value is used, which for a
//   score mod is at visible keys, a kernel reports it. evaluate() gives the value and the fault.
//
// With a derivative, a score mod's evaluate(score, b, h, q, kv) gives a mod_ops::Derived, and
// load_partner(term, address) reads an element of that term's partner.
//
// The text depends on the graph's structure and its tables' dtypes. Constants, pointers, sizes and
// strides are fields, and no name or other text of the user's enters it. Only these change it, none
// of which ordinary values do: integers past 32 bits, an empty table, a constant divisor that is
// not positive or has no normal reciprocal, and a factor past kMostGain on an approximated
// function.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "expr/differentiate.h"
#include "expr/graph.h"
#include "expr/ranges.h"
#include "expr/table.h"
#include "plan/status.h"

namespace flexattn::cuda {

using plan::ModKind;

// Past this size, a struct's constants move to device memory, and it holds a pointer to them.
inline constexpr std::size_t kMostInlineBytes = 1024;
// No struct is larger, so two fit in a kernel's parameters beside its own.
inline constexpr std::size_t kMaxModBytes = 12288;
// With 16-bit inputs, a function may have an absolute error of 2^-21 if the mod's result amplifies
// that by at most this.
inline constexpr double kMostGain = 256;

struct ModDescription {
  ModKind kind = ModKind::score;
  const expr::Graph* graph = nullptr;  // Null if the call has none.
  // As kernels will read them. Their elements are not read, unless they have a summary.
  std::span<const expr::Table> tables = {};
  expr::Box box = {};                            // Holds all the call's positions.
  DType dtype = DType::f32;                      // Of the attention, which sets the accuracy.
  const expr::Derivative* derivative = nullptr;  // If set, `graph` is its graph.
};

// Where a struct holds a table's address and strides.
struct TableField {
  enum class Kind : std::uint8_t { data, stride32, stride64 };

  Kind kind = Kind::data;
  std::int32_t table = 0;
  int dim = 0;
  std::size_t offset = 0;
};

struct ModCode {
  std::string text;
  // False if range analysis shows that fault() is 0 at all the call's positions.
  bool may_fault = false;
  // The struct, but for its table fields and, if there are `spilled` bytes, their address.
  std::vector<std::byte> fields;
  std::vector<TableField> table_fields;
  std::vector<std::byte> spilled;

  // Writes the whole struct. `tables` and `spilled_copy` point to memory that the code can read.
  void write(std::span<const expr::Table> tables, const void* spilled_copy, std::byte* to) const;
};

// The gradients of the tables that have terms lie end to end, each row-major. Table t has the
// entries from offsets[t] to offsets[t + 1].
std::vector<std::int64_t> gradient_offsets(const expr::Derivative& derivative);

// Throws limit_exceeded if the tables' fields take more than kMaxModBytes.
ModCode generate(const ModDescription& mod);

}  // namespace flexattn::cuda
