// Times oneDNN's graph SDPA for onednn_peer.py, which writes its arguments and inputs.
//
//   onednn_sdpa version
//   onednn_sdpa FOLDER SECONDS COPIES SOFTCAP CAUSAL TENSOR...
//
// The tensors are q, k, v and optionally mask, each given as "bf16,1,8,2048,64" and stored
// row-major in FOLDER/NAME. A float mask is added to the scores, and a bool one marks hidden pairs.
// It prints "ready" once the graph is compiled, runs once, writes FOLDER/out, and prints that run's
// seconds; then it runs for SECONDS and prints the best. It exits with kUnsupported if oneDNN
// cannot run the graph.

#include <oneapi/dnnl/dnnl_graph.hpp>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <limits>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

namespace dg = dnnl::graph;
using Logical = dg::logical_tensor;
using Type = Logical::data_type;
using Kind = dg::op::kind;

constexpr int kUnsupported = 3;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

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
  Attention(std::string folder, int copies, float softcap, bool causal,
            const std::vector<Operand>& operands)
      : folder_(std::move(folder)), copies_(copies) {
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

  void save_output() const {
    std::ofstream file(folder_ + "/out", std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    file.write(static_cast<const char*>(memory_.at(out_.get_id()).front().get_data_handle()),
               static_cast<std::streamsize>(out_.get_mem_size()));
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
      std::ifstream file(folder_ + "/" + name, std::ios::binary);
      file.exceptions(std::ios::failbit | std::ios::badbit);
      file.read(static_cast<char*>(allocate(logical).get_data_handle()),
                static_cast<std::streamsize>(logical.get_mem_size()));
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
        throw Unsupported("no kernel for this dtype or pattern on this CPU");
      }
      const std::vector<Logical> inputs = partition.get_input_ports();
      const std::vector<Logical> outputs = partition.get_output_ports();
      Stage stage{partition.compile(inputs, outputs, engine_), {}, {}};
      for (int copy = 0; copy < copies_; ++copy) {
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

  std::string folder_;
  int copies_;
  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  dg::graph graph_{dnnl::engine::kind::cpu};
  std::size_t next_id_ = 0;
  std::map<std::size_t, std::vector<dg::tensor>> memory_;
  Logical out_;
  std::vector<Stage> stages_;
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void time_attention(const std::vector<std::string>& arguments) {
  std::vector<Operand> operands;
  for (std::size_t i = 5; i < arguments.size(); ++i) {
    operands.push_back(parse_operand(arguments[i]));
  }
  const double seconds = std::stod(arguments.at(1));
  const int copies = std::stoi(arguments.at(2));
  Attention attention(arguments[0], copies, std::stof(arguments.at(3)), arguments.at(4) == "1",
                      operands);
  std::cout << "ready\n" << std::flush;

  int runs = 0;
  const auto timed_run = [&] {
    const double start = now();
    attention.run(runs++ % copies);
    return now() - start;
  };
  double best = timed_run();
  attention.save_output();
  std::cout << best << '\n' << std::flush;
  const double end = now() + seconds;
  do {
    best = std::min(best, timed_run());
  } while (now() < end);
  std::cout << best << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.at(0) == "version") {
      const dnnl_version_t& version = *dnnl_version();
      std::cout << version.major << '.' << version.minor << '.' << version.patch << '\n';
    } else {
      time_attention(arguments);
    }
    return EXIT_SUCCESS;
  } catch (const Unsupported& error) {
    std::cerr << error.what() << '\n';
    return kUnsupported;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
