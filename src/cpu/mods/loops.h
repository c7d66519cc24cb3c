#pragma once

// The vector loops that mod programs are made of, as plain functions for scalar code to call.
//
// Values are 32 bits wide: floats, integers that range analysis has shown to fit, and booleans as
// all ones or zero. Other integers and float64 take 64. Loops work on whole vectors, so buffers are
// padded.

#include <array>
#include <cstddef>
#include <cstdint>

#include "expr/graph.h"
#include "flexattn/execution.h"
#include "templates/simd/row_list.h"

namespace flexattn::cpu {

// A value for each row and lane: data[row * row_step + lane * lane_step].
struct Strided {
  void* data = nullptr;
  std::int32_t row_step = 0;
  std::int32_t lane_step = 0;  // 1, or 0 if a row's lanes all have one value.

  template <class T>
  T& at(int row, int lane) const {
    return static_cast<T*>(data)[row * row_step + lane * lane_step];
  }
};

struct LoopArgs {
  int rows = 0;
  int lanes = 0;
  Strided out;
  std::array<Strided, kMaxRank> in;
};

using Loop = void (*)(const LoopArgs& args);

// Loops that are no single operation of a graph.
enum class Fused : std::uint8_t {
  copy,
  mul_add,  // a * b + c
  mul_sub,  // a * b - c
  sub_mul,  // c - a * b
  narrow,   // A float64 as a float32 that is finite if it was.
};

// The dimensions of a table that vary in a read, one for each of a loop's inputs. No offset into
// them passes 2^31 bytes.
struct TableDims {
  const void* data = nullptr;
  DType dtype = DType::f32;
  std::int32_t dense = 0;  // At least so many elements from `data` on are all the table's.
  int count = 0;
  std::array<std::int32_t, kMaxRank> sizes{};
  std::array<std::int32_t, kMaxRank> strides{};
  std::array<bool, kMaxRank> wide{};  // Whether the index takes 64 bits.
};

// An exact function's value x may be approximate if all that becomes of it is the floor of
// `x * factor + offset`, or its sign, and that is further from changing than
// `|x| * relative + absolute`.
struct Leeway {
  double factor = 1;
  double offset = 0;
  double relative = 0;  // 0 if there is none.
  double absolute = 0;
  bool only_sign = false;
};

// An operation on integers, some of which take 64 bits.
struct LongStep {
  expr::Op op;
  expr::Type type;  // Of the result.
  int inputs;
  std::array<bool, 3> wide;
  bool wide_result;
};

struct ModLoops {
  // The loop for an operation whose first operand has the type `from`, or null if it has only a
  // scalar form.
  Loop (*find)(expr::Op op, expr::Type from, expr::Type to);
  // The same for an exact float32 node whose operation backends otherwise approximate.
  Loop (*exact)(expr::Op op);
  Loop (*fused)(Fused kind);
  // After `find`'s loop: puts the exact value in the lanes that have no leeway.
  void (*settle)(expr::Op op, expr::Type type, const Leeway& leeway, const LoopArgs& args);
  // Casts floats of that type to integers of 64 bits.
  void (*to_longs)(expr::Type from, const LoopArgs& args);
  // False, with nothing done, if the operation has only a scalar form.
  bool (*on_longs)(const LongStep& step, const LoopArgs& args);
  // out = table[in...], in 64 bits if the table's dtype is given as float64.
  void (*read)(const LoopArgs& args, const TableDims& table);
  // out(i, lane) = element i of row `lane`. The rows are floats or booleans, and `out` has room for
  // them rounded up to 16.
  void (*transpose)(const RowList& per_lane, Strided out);
  // out(row, lane) = the dot product of their two rows, with the same room.
  void (*dot)(const RowList& per_row, const RowList& per_lane, Strided out);
  // The same in float64, for rows of any dtype, summed in order as expr::apply does.
  void (*double_dot)(const RowList& per_row, const RowList& per_lane, Strided out);
  // One word per row of a boolean, with a bit per lane. Bits past `lanes` hold junk.
  void (*to_bits)(const Strided& values, int rows, int lanes, std::uint64_t* bits);
  // The same words, in `out`, from a comparison of integers.
  void (*compare_to_bits)(expr::Op op, const LoopArgs& args);
};

const ModLoops& mod_loops(Isa isa);

}  // namespace flexattn::cpu
