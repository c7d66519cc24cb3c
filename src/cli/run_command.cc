#include "cli/accuracy.h"
#include "cli/choice.h"
#include "cli/commands.h"
#include "cli/device.h"
#include "cli/tables.h"
#include "core/check.h"
#include "dispatch/one_call.h"
#include "flexattn/attention.h"
#include "io/header.h"
#include "io/printable.h"

namespace flexattn::cli {
namespace {

// Adds or drops leading dimensions of size 1.
Tensor with_rank(Tensor tensor, int rank) {
  while (tensor.rank() != rank) {
    tensor = tensor.rank() < rank ? tensor.unsqueeze(0) : tensor.select(0, 0);
  }
  return tensor;
}

Tensor read_input(const SafetensorsFile& file, const std::string& name, const char* flag) {
  require(file.find(name) != nullptr, file.path(), ": has no tensor ", io::quote(name), "; it has ",
          io::some_names(file.tensors()), "; ", flag, " names another");
  return file.read(name);
}

// Whether the length comes before the heads. `k` has the file's sizes.
bool is_length_first(const std::optional<std::string>& layout, const Tensor& k) {
  if (layout) {
    require(layout == "bhld" || layout == "blhd", "--layout must be bhld or blhd, not ",
            io::quote(*layout));
  } else if (k.rank() > 2) {
    require(
        k.size(-3) <= k.size(-2) || k.numel() == 0, "k has sizes ", k.sizes(), ", which would be ",
        k.size(-3), " KV heads of only ", k.size(-2),
        " keys: give --layout blhd if the length comes before the heads, or else --layout bhld");
  }
  return layout == "blhd" && k.rank() > 2;
}

AttentionOptions options_for(const RunArguments& arguments, const SafetensorsFile& file) {
  Tables tables(file, arguments.aliases);
  AttentionOptions options;
  options.mask_mod = arguments.mask ? tables.parse_mask(*arguments.mask) : MaskMod();
  options.score_mod = arguments.score ? tables.parse_score(*arguments.score) : ScoreMod();
  options.sinks = arguments.sinks ? file.read(*arguments.sinks) : Tensor();
  options.kv_lens = arguments.kv_lens ? file.read(*arguments.kv_lens) : Tensor();
  options.execution.backend = backend_of_device(arguments.device);
  options.scale = arguments.scale;
  options.q_offset = arguments.q_offset;
  options.execution.threads = arguments.threads;
  options.execution.gemm = parse_gemm(arguments.gemm);
  return options;
}

}  // namespace

std::string run_command(const RunArguments& arguments) {
  const auto file = SafetensorsFile::open(arguments.input);
  require_no_input(file, arguments.output);
  AttentionOptions options = options_for(arguments, file);

  Tensor q = read_input(file, arguments.q, "--q");
  Tensor k = read_input(file, arguments.k, "--k");
  Tensor v = read_input(file, arguments.v, "--v");
  const int rank = q.rank();
  require(rank >= 2 && rank <= 4 && k.rank() == rank && v.rank() == rank,
          "q, k and v must all be [batch, heads, length, dim], [heads, length, dim] or "
          "[length, dim], but are ",
          q.sizes(), ", ", k.sizes(), " and ", v.sizes());
  const bool length_first = is_length_first(arguments.layout, k);
  const auto swapped = [&](const Tensor& tensor) {
    return length_first ? tensor.transpose(1, 2) : tensor;
  };
  q = swapped(with_rank(q, 4));
  k = swapped(with_rank(k, 4));
  v = swapped(with_rank(v, 4));

  Plan plan = detail::OneCall::plan();
  plan.replan(q, k, v, options);
  const Tensor out = Tensor::empty(arguments.out_f32 ? DType::f32 : q.dtype(),
                                   {q.size(0), q.size(1), q.size(2), v.size(3)});
  options.lse = Tensor::empty(DType::f32, {q.size(0), q.size(1), q.size(2)});
  plan.run(q, k, v, out, {.lse = options.lse});

  std::string report = arguments.explain ? plan.explain() : "";
  if (!report.empty() && report.back() != '\n') {
    report += '\n';
  }
  if (arguments.check) {
    const Accuracy accuracy = measure_accuracy(q, k, v, out, options);
    if (!accuracy.ok()) {
      throw std::runtime_error(concat("check failed, and nothing was written: ", accuracy));
    }
    report += concat("check passed: ", accuracy, "\n");
  }

  const Tensor saved_out = with_rank(swapped(out), rank);
  const Tensor saved_lse = with_rank(swapped(options.lse), rank - 1);
  save_safetensors(arguments.output, {{"out", saved_out}, {"lse", saved_lse}});
  return concat(report, "wrote out ", out.dtype(), " ", saved_out.sizes(), " and lse f32 ",
                saved_lse.sizes(), "\n");
}

}  // namespace flexattn::cli
