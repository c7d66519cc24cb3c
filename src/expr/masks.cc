#include "flexattn/masks.h"

#include "core/check.h"
#include "expr/broadcast.h"

namespace flexattn::masks {
namespace {

using expr::checked;
using expr::read_broadcast;
using Index = const IntExpr&;

void require_at_least(std::int64_t least, std::int64_t value, const char* what) {
  require(value >= least, what, " must be at least ", least, ", not ", value);
}

Captured capture_lengths(const Tensor& lengths, const char* what, const char* name) {
  return Captured(checked(lengths, {what, "integers of [batch]", is_integer, 1, 1}), name);
}

// Along one axis of the image.
Expr in_patch(Index query, Index key, std::int64_t size, std::int64_t kernel) {
  const IntExpr start = clamp(query - kernel / 2, 0, size - kernel);
  return key >= start && key < start + kernel;
}

}  // namespace

MaskMod causal() {
  return [](Index, Index, Index q, Index kv) { return q >= kv; };
}

MaskMod sliding_window(std::int64_t size) {
  require_at_least(1, size, "a sliding window's size");
  return [&](Index, Index, Index q, Index kv) { return q >= kv && q - kv < size; };
}

MaskMod window(std::int64_t left, std::int64_t right) {
  require_at_least(0, left, "a window's left side");
  require_at_least(0, right, "a window's right side");
  return [&](Index, Index, Index q, Index kv) { return q - kv <= left && q - kv >= -right; };
}

MaskMod prefix_lm(std::int64_t length) {
  require_at_least(0, length, "a prefix's length");
  return [&](Index, Index, Index q, Index kv) { return q >= kv || kv < length; };
}

MaskMod prefix_lm(const Tensor& lengths) {
  const Captured prefix = capture_lengths(lengths, "prefix lengths", "prefix");
  return [&](Index b, Index, Index q, Index kv) {
    return q >= kv || kv < read_broadcast(prefix, {b});
  };
}

MaskMod document(const Tensor& ids) {
  const Captured doc(
      checked(ids, {"document ids", "integers of [length] or [batch, length]", is_integer, 1, 2}),
      "doc");
  return [&](Index b, Index, Index q, Index kv) {
    return read_broadcast(doc, {b, q}, 1) == read_broadcast(doc, {b, kv}, 1);
  };
}

MaskMod chunked(std::int64_t size) {
  require_at_least(1, size, "a chunk's size");
  return [&](Index, Index, Index q, Index kv) { return floor_div(q, size) == floor_div(kv, size); };
}

MaskMod dilated(std::int64_t step) {
  require_at_least(1, step, "a dilation's step");
  // Each side depends on one position, so only the comparison runs per pair.
  return [&](Index, Index, Index q, Index kv) { return q % step == kv % step; };
}

MaskMod padding(const Tensor& lengths) {
  const Captured table = capture_lengths(lengths, "padding lengths", "lengths");
  return [&](Index b, Index, Index, Index kv) { return kv < read_broadcast(table, {b}); };
}

MaskMod neighborhood_2d(const Neighborhood& shape) {
  require(shape.kernel_height >= 1 && shape.kernel_height <= shape.height &&
              shape.kernel_width >= 1 && shape.kernel_width <= shape.width,
          "a neighborhood's kernel must be at least 1 x 1 and fit the image of ", shape.height,
          " x ", shape.width, ", but is ", shape.kernel_height, " x ", shape.kernel_width);
  return [&](Index, Index, Index q, Index kv) {
    return in_patch(floor_div(q, shape.width), floor_div(kv, shape.width), shape.height,
                    shape.kernel_height) &&
           in_patch(q % shape.width, kv % shape.width, shape.width, shape.kernel_width);
  };
}

MaskMod dense(const Tensor& visible) {
  const auto is_boolean = [](DType dtype) { return dtype == DType::boolean; };
  const Captured table(
      checked(visible, {"a dense mask", "booleans of 2 to 4 dimensions", is_boolean, 2, 4}),
      "mask");
  return [&](Index b, Index h, Index q, Index kv) { return read_broadcast(table, {b, h, q, kv}); };
}

}  // namespace flexattn::masks
