// Times oneDNN's matmul with prepacked weights, for linear_peers.py.
//
//   onednn_linear FOLDER SECONDS COPIES ROWS OUT_FEATURES IN_FEATURES X_DTYPE WEIGHT_DTYPE
//
// FOLDER holds x, weight as [out_features, in_features], and for an i8 weight its f32 scales. The
// output has x's dtype.

#include <oneapi/dnnl/dnnl.hpp>

#include <cstring>
#include <map>
#include <string_view>
#include <unordered_map>

#include "program.h"

namespace {

using dnnl::memory;
using Tag = memory::format_tag;
using Type = memory::data_type;

void time_linear(const peers::Job& job) {
  const std::map<std::string, Type> types = {
      {"f32", Type::f32}, {"bf16", Type::bf16}, {"f16", Type::f16}, {"i8", Type::s8}};
  const memory::dim m = std::stoll(job.arguments.at(0));
  const memory::dim n = std::stoll(job.arguments.at(1));
  const memory::dim k = std::stoll(job.arguments.at(2));
  const Type x_type = types.at(job.arguments.at(3));
  const Type weight_type = types.at(job.arguments.at(4));

  const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  dnnl::stream stream(engine);
  const auto load = [&](const std::string& name, const memory::desc& layout) {
    memory loaded(layout, engine);
    job.read(name, loaded.get_data_handle(), layout.get_size());
    return loaded;
  };

  const memory out({{m, n}, x_type, Tag::ab}, engine);
  std::unordered_map<int, memory> arguments = {{DNNL_ARG_SRC, load("x", {{m, k}, x_type, Tag::ab})},
                                               {DNNL_ARG_DST, out}};
  dnnl::primitive_attr attributes;
  if (weight_type == Type::s8) {
    attributes.set_scales_mask(DNNL_ARG_WEIGHTS, 1 << 1);
    attributes.set_fpmath_mode(
        x_type == Type::bf16 ? dnnl::fpmath_mode::bf16 : dnnl::fpmath_mode::strict, true);
    arguments[DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS] = load("scales", {{n}, Type::f32, Tag::a});
  }
  const dnnl::matmul::primitive_desc description(engine, arguments[DNNL_ARG_SRC].get_desc(),
                                                 {{k, n}, weight_type, Tag::any}, out.get_desc(),
                                                 attributes, true);
  if (!description || std::string_view(description.impl_info_str()).starts_with("ref")) {
    throw peers::Unsupported("no kernel for this dtype or pattern on this CPU");
  }

  memory plain = load("weight", {{k, n}, weight_type, Tag::ba});
  memory packed(description.weights_desc(), engine);
  dnnl::reorder(plain, packed).execute(stream, plain, packed);
  stream.wait();
  std::vector copies(job.copies, arguments);
  for (auto& copy : copies) {
    copy[DNNL_ARG_WEIGHTS] = memory(packed.get_desc(), engine);
    std::memcpy(copy[DNNL_ARG_WEIGHTS].get_data_handle(), packed.get_data_handle(),
                packed.get_desc().get_size());
  }

  const dnnl::matmul matmul(description);
  job.time(
      [&](int copy) {
        matmul.execute(stream, copies[copy]);
        stream.wait();
      },
      out.get_data_handle(), out.get_desc().get_size());
}

}  // namespace

int main(int argc, char** argv) {
  const dnnl_version_t& version = *dnnl_version();
  return peers::run_program(argc, argv, {version.major, version.minor, version.patch}, time_linear);
}
