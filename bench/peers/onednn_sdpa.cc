// Times oneDNN's graph SDPA for onednn_peer.py, which writes its arguments and inputs.
//
//   onednn_sdpa FOLDER SECONDS COPIES SOFTCAP CAUSAL TENSOR...
//
// The tensors are q, k, v and optionally mask, each given as "bf16,1,8,2048,64" and stored
// row-major in FOLDER/NAME. A float mask is added to the scores, and a bool one marks hidden pairs.

#include <oneapi/dnnl/dnnl_graph.hpp>

#include <cmath>
#include <limits>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "program.h"

namespace {

namespace dg = dnnl::graph;
using Logical = dg::logical_tensor;
using Type = Logical::data_type;
using Kind = dg::op::kind;

constexpr float kHidden = -std::numeric_limits<float>::infinity();

struct Operand {
  Type type = Type::f32;
  Logical::dims sizes;
};

Operand parse_operand(const std::string& text) {
  static const std::map<std::string, Type> types = {
      {"f32", Type::f32}, {"bf16", Type::bf16}, {"f16", Type::f16}, {"bool", Type::boolean}};
  std::istringstream fields(text);
  std::string field;
  std::getline(fields, field, ',');
  Operand operand{types.at(field), {}};
  while (std::getline(fields, field, ',')) {
    operand.sizes.push_back(std::stoll(field));
  }
  return operand;
}

// The graph, and the memory of its inputs and its output.
class Attention {
 public:
  Attention(peers::Job job, float softcap, bool causal, const std::vector<Operand>& operands)
      : job_(std::move(job)) {
    const int copies = job_.copies;
    const Operand& q = operands.at(0);
    const auto rank = std::ssize(q.sizes);
    Logical::dims scores = q.sizes;
    scores.back() = operands.at(1).sizes[rank - 2];
    Logical::dims out = q.sizes;
    out.back() = operands.at(2).sizes.back();
    const auto step = [&](Kind kind, const std::vector<Logical>& inputs, Type type = Type::f32) {
      return add(kind, inputs, {type, scores}, [](dg::op&) {});
    };
    const auto along = [&](Kind kind, const Logical& input, Type type, std::int64_t axis) {
      return add(kind, {input}, {type, scores},
                 [&](dg::op& op) { op.set_attr(dg::op::attr::axis, axis); });
    };

    Logical score =
        add(Kind::MatMul, {load("q", q, copies), load("k", operands[1], copies)},
            {Type::f32, scores}, [](dg::op& op) { op.set_attr(dg::op::attr::transpose_b, true); });
    // The fused pattern has one factor before the tanh.
    const float scale = 1 / std::sqrt(static_cast<float>(q.sizes.back()));
    score = step(Kind::Multiply, {score, scalar(softcap != 0 ? scale / softcap : scale)});
    if (softcap != 0) {
      score = step(Kind::Multiply, {step(Kind::Tanh, {score}), scalar(softcap)});
    }
    if (causal) {
      const Logical row = along(Kind::GenIndex, score, Type::s32, -2);
      const Logical column = along(Kind::GenIndex, score, Type::s32, -1);
      const Logical visible = step(Kind::GreaterEqual, {row, column}, Type::boolean);
      score = step(Kind::Select, {visible, score, scalar(kHidden)});
    }
    if (operands.size() > 3) {
      const Logical mask = load("mask", operands[3], 1);
      score = operands[3].type == Type::boolean ? step(Kind::Select, {mask, scalar(kHidden), score})
                                                : step(Kind::Add, {score, mask});
    }
    const Logical weights = along(Kind::SoftMax, score, q.type, -1);
    out_ =
        add(Kind::MatMul, {weights, load("v", operands[2], copies)}, {q.type, out}, [](dg::op&) {});
    compile();
  }

  void run(int copy) {
    for (const Stage& stage : stages_) {
      stage.partition.execute(stream_, stage.inputs[copy], stage.outputs);
    }
    stream_.wait();
  }

  void time() {
    job_.time([&](int copy) { run(copy); }, memory_.at(out_.get_id()).front().get_data_handle(),
              out_.get_mem_size());
  }

 private:
  struct Stage {
    dg::compiled_partition partition;
    std::vector<std::vector<dg::tensor>> inputs;  // For each copy.
    std::vector<dg::tensor> outputs;
  };

  Logical declare(const Operand& operand) {
    return {next_id_++, operand.type, operand.sizes, Logical::layout_type::strided};
  }

  const dg::tensor& allocate(const Logical& logical) {
    return memory_[logical.get_id()].emplace_back(logical, engine_, DNNL_MEMORY_ALLOCATE);
  }

  Logical load(const std::string& name, const Operand& operand, int copies) {
    const Logical logical = declare(operand);
    for (int copy = 0; copy < copies; ++copy) {
      job_.read(name, allocate(logical).get_data_handle(), logical.get_mem_size());
    }
    return logical;
  }

  Logical scalar(float value) {
    const Logical logical = declare({Type::f32, {1}});
    *static_cast<float*>(allocate(logical).get_data_handle()) = value;
    return logical;
  }

  template <class Configure>
  Logical add(Kind kind, const std::vector<Logical>& inputs, const Operand& result,
              const Configure& configure) {
    const Logical output = declare(result);
    dg::op op(next_id_++, kind, inputs, {output});
    configure(op);
    graph_.add_op(op);
    return output;
  }

  // A graph that oneDNN fuses is one partition. Otherwise the partitions run in turn.
  void compile() {
    graph_.finalize();
    for (const dg::partition& partition : graph_.get_partitions()) {
      if (!partition.is_supported()) {
        throw peers::Unsupported("no kernel for this dtype or pattern on this CPU");
      }
      const std::vector<Logical> inputs = partition.get_input_ports();
      const std::vector<Logical> outputs = partition.get_output_ports();
      Stage stage{partition.compile(inputs, outputs, engine_), {}, {}};
      for (int copy = 0; copy < job_.copies; ++copy) {
        std::vector<dg::tensor>& tensors = stage.inputs.emplace_back();
        for (const Logical& input : inputs) {
          const std::vector<dg::tensor>& all = memory_.at(input.get_id());
          tensors.push_back(all[copy % all.size()]);
        }
      }
      for (const Logical& output : outputs) {
        stage.outputs.push_back(allocate(output));
      }
      stages_.push_back(std::move(stage));
    }
  }

  peers::Job job_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dg::graph graph_{dnnl::engine::kind::cpu};
  std::size_t next_id_ = 0;
  std::map<std::size_t, std::vector<dg::tensor>> memory_;
  Logical out_;
  std::vector<Stage> stages_;
};

void time_attention(const peers::Job& job) {
  std::vector<Operand> operands;
  for (std::size_t i = 2; i < job.arguments.size(); ++i) {
    operands.push_back(parse_operand(job.arguments[i]));
  }
  Attention(job, std::stof(job.arguments.at(0)), job.arguments.at(1) == "1", operands).time();
}

}  // namespace

int main(int argc, char** argv) {
  const dnnl_version_t& version = *dnnl_version();
  return peers::run_program(argc, argv, {version.major, version.minor, version.patch},
                            time_attention);
}
