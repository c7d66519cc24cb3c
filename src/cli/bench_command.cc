#include "cli/bench_command.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <stdexcept>

#include "bench/attention_case.h"
#include "bench/ceiling.h"
#include "bench/gpu_case.h"
#include "bench/report.h"
#include "bench/simulate.h"
#include "cli/choice.h"
#include "cli/device.h"
#include "cli/tables.h"
#include "core/check.h"
#include "core/threads.h"
#include "flexattn/safetensors.h"
#include "io/file.h"
#include "io/printable.h"

namespace flexattn::cli {
namespace {

void print(std::FILE* file, const std::string& text) {
  if (std::fputs(text.c_str(), file) == EOF || std::fflush(file) != 0) {
    fail(ErrorCode::bad_file, "could not write the benchmark's output");
  }
}

// The tensors of the file that the problem's mods read.
std::vector<Captured> read_tables(const CustomProblem& flags) {
  Tables tables(flags.tables ? std::optional(SafetensorsFile::open(*flags.tables)) : std::nullopt,
                flags.aliases);
  std::vector<Captured> captures;
  if (flags.mask) {
    captures = tables.parse_mask(*flags.mask).captures();
  }
  if (flags.score) {
    const ScoreMod score = tables.parse_score(*flags.score);
    for (const Captured& table : score.captures()) {
      if (std::ranges::find(captures, table) == captures.end()) {
        captures.push_back(table);
      }
    }
  }
  return captures;
}

bench::Workload custom_workload(const CustomProblem& flags) {
  constexpr std::int64_t kDefaultLength = 2048;
  bench::AttentionProblem problem;
  problem.shape.batch = flags.batch.value_or(1);
  problem.shape.heads = flags.heads.value_or(8);
  problem.shape.kv_heads = flags.kv_heads.value_or(problem.shape.heads);
  problem.shape.q_len = flags.q_len.value_or(flags.len.value_or(kDefaultLength));
  problem.shape.kv_len = flags.kv_len.value_or(flags.len.value_or(kDefaultLength));
  problem.shape.dim = flags.dim.value_or(128);
  problem.v_dim = flags.v_dim;
  problem.q_block = flags.q_block.value_or(flags.block.value_or(problem.q_block));
  problem.kv_block = flags.kv_block.value_or(flags.block.value_or(problem.kv_block));
  problem.q_offset = flags.q_offset.value_or(0);
  problem.dtype =
      parse_choice("--dtype", flags.dtype.value_or("bf16"), {DType::bf16, DType::f16, DType::f32});
  problem.products = parse_choice("--products", flags.products.value_or("exact"),
                                  {Products::exact, Products::bf16, Products::int8});
  const std::string order = flags.order.value_or("bhld");
  require(order == "bhld" || order == "blhd", "--order must be bhld or blhd, not ",
          io::quote(order));
  problem.length_major = order == "blhd";
  problem.mask = flags.mask.value_or("");
  problem.score = flags.score.value_or("");
  problem.warm = flags.warm;
  problem.tables = [flags] { return read_tables(flags); };
  return bench::make_workload<bench::AttentionCase>("custom", "custom", std::nullopt, problem);
}

std::vector<bench::Workload> choose_workloads(const BenchArguments& arguments) {
  if (arguments.custom != CustomProblem()) {
    require(arguments.names.empty(),
            "give workload names or the flags of a custom problem, not both");
    return {custom_workload(arguments.custom)};
  }
  if (arguments.names.empty() && arguments.device == "cuda") {
    return bench::select_workloads(std::vector<std::string>{"gpu"});
  }
  if (arguments.names.empty() && arguments.scaling) {
    return bench::select_workloads(std::vector<std::string>{"llama", "bert", "decode-gqa-paged",
                                                            "decode-one", "chunk-64",
                                                            "bert-backward", "linear-1"});
  }
  const std::vector<std::string> all = {"all"};
  return bench::select_workloads(arguments.list && arguments.names.empty() ? all : arguments.names);
}

// The workloads' targets are for the CPU.
void place_workloads(Backend backend, std::vector<bench::Workload>& workloads) {
  for (bench::Workload& workload : workloads) {
    require(backend == Backend::cuda || workload.group != "gpu", workload.name,
            " needs --device cuda");
    if (backend == Backend::cuda) {
      workload.targets.reset();
      workload.make_case = [make = workload.make_case](const Execution& execution) {
        return bench::on_gpu(make(execution));
      };
    }
  }
}

void export_workload(const bench::Workload& workload, const std::string& folder,
                     const Execution& execution, std::FILE* out) {
  const std::unique_ptr<bench::Case> subject = workload.make_case(execution);
  subject->set_up(1);
  const bench::NamedTensors tensors = subject->tensors();
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) {
    io::fail_file(folder, error.message());
  }
  const std::string path = concat(folder, "/", workload.name, ".safetensors");
  save_safetensors(path, {tensors.begin(), tensors.end()},
                   {{"problem", bench::to_json(subject->description())}});
  print(out, path + "\n");
}

std::string describe_error(const std::string& name, const bench::Accuracy& accuracy) {
  return concat(name, " has the error ", accuracy.error, ", past the limit of ", accuracy.limit);
}

void time_workloads(const std::vector<bench::Workload>& workloads,
                    const bench::MeasureOptions& options, bool json, std::FILE* out,
                    std::FILE* log) {
  const std::string machine = concat("instruction set ", bench::isa_in_use(options.execution),
                                     ", gemm ", bench::gemm_in_use(options.execution), ", threads ",
                                     thread_count(options.execution), "\n");
  // On a terminal each progress line gives way to its result.
  const bool erase = !json && isatty(fileno(log)) != 0;
  std::vector<bench::Result> results;
  std::string wrong;
  for (const bench::Workload& workload : workloads) {
    const std::unique_ptr<bench::Case> subject = workload.make_case(options.execution);
    if (results.empty()) {
      print(json ? log : out, json ? machine : machine + bench::table_header());
    }
    print(log, concat("[", results.size() + 1, "/", workloads.size(), "] ", workload.name,
                      erase ? " " : "\n"));
    results.push_back({workload, subject->description(), bench::measure(*subject, options)});
    print(log, erase ? "\r\x1b[K" : "");
    print(out, json ? "" : bench::table_row(results.back(), results));
    if (const bench::Accuracy accuracy = results.back().measurement.accuracy; !accuracy.passed()) {
      wrong += (wrong.empty() ? "" : "; ") + describe_error(workload.name, accuracy);
    }
  }
  if (json) {
    print(out, bench::to_json(results, options.execution));
  }
  if (!wrong.empty()) {
    throw std::runtime_error("wrong result: " + wrong);
  }
}

void simulate_workloads(const std::vector<bench::Workload>& workloads,
                        const BenchArguments& arguments, const bench::MeasureOptions& options,
                        std::FILE* out) {
  const bool json = arguments.json;
  std::vector<double> bandwidths;
  bandwidths.reserve(arguments.bandwidths.size());
  for (const int gigabytes : arguments.bandwidths) {
    bandwidths.push_back(gigabytes * 1e9);
  }
  for (const bench::Workload& workload : workloads) {
    require(bench::can_simulate(workload),
            "--simulate takes one call of attention on the CPU, not ", workload.name);
  }
  std::vector<bench::Simulated> results;
  for (const bench::Workload& workload : workloads) {
    for (const bench::Simulation& simulation :
         bench::simulate(workload, arguments.simulate, bandwidths, options)) {
      print(out, json || !results.empty() ? "" : bench::simulation_header());
      results.push_back({workload.name, simulation});
      print(out, json ? "" : bench::table_row(results.back()));
    }
  }
  print(out, json ? bench::to_json(results) : "");
  for (const auto& [name, simulation] : results) {
    if (!simulation.accuracy.passed()) {
      throw std::runtime_error("wrong result: " + describe_error(name, simulation.accuracy));
    }
  }
}

void scale_workloads(const std::vector<bench::Workload>& workloads, const BenchArguments& arguments,
                     const bench::MeasureOptions& options, std::FILE* out) {
  for (const bench::Workload& workload : workloads) {
    require(bench::can_simulate(workload) || workload.name.starts_with("linear"),
            "--scaling takes attention and linear workloads on the CPU, not ", workload.name);
  }
  io::OutputFile chart(*arguments.scaling);
  std::vector<bench::Scaling> results;
  print(out, arguments.json ? "" : bench::scaling_header());
  for (const bench::Workload& workload : workloads) {
    const bench::Scaling& result = results.emplace_back(bench::measure_scaling(workload, options));
    print(out, arguments.json ? "" : bench::table_rows(result));
    if (!result.accuracy.passed()) {
      throw std::runtime_error("wrong result: " + describe_error(result.name, result.accuracy));
    }
  }
  print(out, arguments.json ? bench::to_json(results) : "");
  chart.write(bench::draw_scaling(results));
  chart.commit();
}

}  // namespace

void bench_command(const BenchArguments& arguments, std::FILE* out, std::FILE* log) {
  Execution execution{.threads = arguments.threads, .gemm = parse_gemm(arguments.gemm)};
  if (arguments.isa) {
    execution.max_isa =
        parse_choice("--isa", *arguments.isa,
                     {Isa::portable, Isa::neon, Isa::neon_dot, Isa::neon_bf16, Isa::avx2,
                      Isa::avx512, Isa::avx512_vnni, Isa::avx512_bf16, Isa::amx});
  }
  std::vector<bench::Workload> workloads = choose_workloads(arguments);
  if (arguments.neighbours) {
    workloads = bench::with_neighbours(workloads);
  }
  if (arguments.list) {
    print(out, bench::list_workloads(workloads, arguments.json));
  } else if (arguments.export_folder) {
    for (const bench::Workload& workload : workloads) {
      export_workload(workload, *arguments.export_folder, execution, out);
    }
  } else if (!arguments.simulate.empty()) {
    simulate_workloads(workloads, arguments, {.execution = execution, .seconds = arguments.seconds},
                       out);
  } else if (arguments.scaling) {
    scale_workloads(workloads, arguments, {.execution = execution, .seconds = arguments.seconds},
                    out);
  } else {
    place_workloads(backend_of_device(arguments.device), workloads);
    time_workloads(workloads, {.execution = execution, .seconds = arguments.seconds},
                   arguments.json, out, log);
  }
}

}  // namespace flexattn::cli
