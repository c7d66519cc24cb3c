// The one file that includes oneDNN, and so the one that knows how its versions differ.

#include "cpu/engines/onednn_matmul.h"

#include <omp.h>
#include <oneapi/dnnl/dnnl.hpp>

#include <array>
#include <map>
#include <mutex>

#include "core/check.h"
#include "core/fork.h"
#include "core/room.h"
#include "flexattn/tensor.h"

namespace flexattn::cpu::onednn {
namespace {

using Descriptor = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

// oneDNN takes its thread count from OpenMP, both when it plans a primitive and when it runs one.
// The setting belongs to the calling thread, so others do not see it change.
class OneThread {
 public:
  OneThread() { omp_set_num_threads(1); }
  ~OneThread() { omp_set_num_threads(before_); }
  OneThread(const OneThread&) = delete;
  OneThread& operator=(const OneThread&) = delete;

 private:
  int before_ = omp_get_max_threads();
};

template <class Body>
auto call(const Shape& shape, const Body& body) {
  const OneThread alone;
  try {
    return body();
  } catch (const dnnl::error& error) {
    fail(error.status == dnnl_out_of_memory ? ErrorCode::out_of_memory : ErrorCode::unsupported,
         "oneDNN failed on a product of ", shape.m, " x ", shape.k, " by ", shape.k, " x ", shape.n,
         " in ", shape.dtype, ": ", error.what(), " (status ", static_cast<int>(error.status), ")");
  }
}

// Never destroyed, since a plan or a weight with static lifetime may outlive any other static.
const dnnl::engine& engine() {
  static const auto* const kEngine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *kEngine;
}

Descriptor matrix(std::int64_t rows, std::int64_t columns, DType dtype, Tag tag = Tag::ab) {
  using Type = dnnl::memory::data_type;
  return {{rows, columns}, dtype == DType::bf16 ? Type::bf16 : Type::f32, tag};
}

// Empty if a bf16 shape has no implementation.
dnnl::matmul::primitive_desc describe(const Shape& shape) {
  const Tag tag = shape.layout == Layout::rows    ? Tag::ab
                  : shape.layout == Layout::pairs ? Tag::BA16a64b2a
                                                  : Tag::any;
  const Descriptor a = matrix(shape.m, shape.k, shape.dtype);
  const Descriptor b = matrix(shape.k, shape.n, shape.dtype, tag);
  const Descriptor c = matrix(shape.m, shape.n, DType::f32);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  // The process's default may allow rounding f32 operands to bf16.
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  const bool may_be_empty = shape.dtype != DType::f32;
#if DNNL_VERSION_MAJOR >= 3
  return {engine(), a, b, c, attributes, may_be_empty};
#else
  return {dnnl::matmul::desc(a, b, c), attributes, engine(), may_be_empty};
#endif
}

// A reorder. Its scratchpad, if it needs one, is made for each call, since threads share it.
class Conversion {
 public:
  Conversion() = default;
  Conversion(const Descriptor& from, const Descriptor& to) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    description_ = {engine(), from, engine(), to, attributes};
    primitive_ = dnnl::reorder(description_);
  }

  void run(const void* from, void* to) const {
    dnnl::stream stream(engine());
    primitive_.execute(
        stream, {{DNNL_ARG_FROM, {description_.src_desc(), engine(), const_cast<void*>(from)}},
                 {DNNL_ARG_TO, {description_.dst_desc(), engine(), to}},
                 {DNNL_ARG_SCRATCHPAD, {description_.scratchpad_desc(), engine()}}});
    stream.wait();
  }

 private:
  dnnl::reorder::primitive_desc description_;
  dnnl::primitive primitive_;
};

class Primitive final : public Matmul {
 public:
  Primitive(const Shape& shape, const dnnl::matmul::primitive_desc& description)
      : shape_(shape),
        kernel_(description.impl_info_str()),
        a_(description.src_desc()),
        b_(description.weights_desc()),
        c_(description.dst_desc()),
        scratch_(description.scratchpad_desc()),
        primitive_(description) {
    if (shape.layout == Layout::preferred) {
      pack_ = {matrix(shape.k, shape.n, shape.dtype), b_};
      widen_ = {b_, matrix(shape.k, shape.n, DType::f32)};
    }
  }

  std::string kernel() const override { return kernel_; }
  std::int64_t b_bytes() const override { return static_cast<std::int64_t>(b_.get_size()); }
  std::int64_t scratch_bytes() const override {
    return static_cast<std::int64_t>(scratch_.get_size());
  }

  // Streams and memory objects may not be shared between threads, and are cheap to make.
  void run(const void* a, const void* b, float* c, std::byte* scratch) const override {
    call(shape_, [&] {
      const dnnl::memory left(a_, engine(), const_cast<void*>(a));
      const dnnl::memory right(b_, engine(), const_cast<void*>(b));
      const dnnl::memory result(c_, engine(), c);
      const dnnl::memory spare(scratch_, engine(), scratch);
      const std::array<dnnl_exec_arg_t, 4> arguments = {{{DNNL_ARG_SRC, left.get()},
                                                         {DNNL_ARG_WEIGHTS, right.get()},
                                                         {DNNL_ARG_DST, result.get()},
                                                         {DNNL_ARG_SCRATCHPAD, spare.get()}}};
      dnnl::stream stream(engine());
      dnnl::error::wrap_c_api(
          dnnl_primitive_execute(primitive_.get(), stream.get(), static_cast<int>(arguments.size()),
                                 arguments.data()),
          "could not execute a primitive");
      stream.wait();
    });
  }

  void pack(const void* rows, void* b) const override {
    call(shape_, [&] { pack_.run(rows, b); });
  }
  void widen(const void* b, float* rows) const override {
    call(shape_, [&] { widen_.run(b, rows); });
  }

 private:
  Shape shape_;
  std::string kernel_;
  Descriptor a_;
  Descriptor b_;
  Descriptor c_;
  Descriptor scratch_;
  dnnl::matmul primitive_;
  Conversion pack_;
  Conversion widen_;
};

// oneDNN crashes if it cannot map memory for the code that it generates. On AVX2 the first product
// takes 6 MiB.
constexpr std::size_t kRoomForCode = std::size_t{32} << 20;

void check_room(std::size_t bytes) {
  if (!room_for_memory(bytes)) {
    fail(ErrorCode::out_of_memory, "out of memory: oneDNN needs room for ", bytes, " more bytes");
  }
}

// Some kernels are generated by their first run, which this makes while there is room.
void rehearse(const Matmul& matmul, const Shape& shape) {
  const auto zeros = [](std::int64_t bytes) { return Tensor::zeros(DType::u8, {bytes}); };
  const Tensor a = zeros(shape.m * shape.k * static_cast<std::int64_t>(size_of(shape.dtype)));
  const Tensor b = zeros(matmul.b_bytes());
  const Tensor c = Tensor::empty(DType::f32, {shape.m, shape.n});
  const Tensor scratch = zeros(matmul.scratch_bytes());
  matmul.run(a.data(), b.data(), c.data_as<float>(),
             static_cast<std::byte*>(scratch.mutable_data()));
}

std::shared_ptr<const Matmul> make_matmul(const Shape& shape) {
  const dnnl::matmul::primitive_desc description = describe(shape);
  if (!description || (shape.dtype != DType::f32 &&
                       std::string_view(description.impl_info_str()).starts_with("ref"))) {
    return nullptr;
  }
  const auto matmul = std::make_shared<Primitive>(shape, description);
  rehearse(*matmul, shape);
  return matmul;
}

}  // namespace

bool available() { return true; }

void check_room_to_run(int threads) {
  check_room((std::size_t{1} << 20) + threads * (std::size_t{256} << 10));
}

bool has_amx() {
  // oneDNN asks Linux for the tile registers before it answers. A later instruction set has all the
  // bits of those that it includes.
  return made_once([] {
    return (dnnl_get_effective_cpu_isa() & dnnl_cpu_isa_avx512_core_amx) ==
           dnnl_cpu_isa_avx512_core_amx;
  });
}

std::shared_ptr<const Matmul> Matmul::find(const Shape& shape) {
  // A model needs a few dozen. Plans and weights keep theirs alive when the cache starts anew.
  constexpr std::size_t kMostCached = 512;
  static constinit std::mutex mutex;
  const GuardedLock lock(mutex);
  // Never destroyed, like the engine.
  static auto& made = *new std::map<Shape, std::shared_ptr<const Matmul>>();

  if (const auto found = made.find(shape); found != made.end()) {
    return found->second;
  }
  if (made.size() >= kMostCached) {
    made.clear();
  }
  check_room(kRoomForCode);
  return made.emplace(shape, call(shape, [&] { return make_matmul(shape); })).first->second;
}

}  // namespace flexattn::cpu::onednn
