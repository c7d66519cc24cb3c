// The command line. Flags are defined here, and the commands take plain structs.

#include <sys/stat.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

#include <charconv>
#include <csignal>
#include <cstdio>
#include <exception>
#include <limits>
#include <memory>

#include "cli/bench_command.h"
#include "cli/commands.h"
#include "core/check.h"
#include "core/math.h"
#include "io/file.h"
#include "io/printable.h"

namespace flexattn::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;

constexpr const char* kGemmHelp = "The GEMM provider: automatic (default), builtin or onednn";

constexpr const char* kExamples = R"(Examples:
  flexattn bench
  flexattn mask '(q >= kv) & (q - kv < 512)' --len 2048
  flexattn run in.safetensors -o out.safetensors --mask 'q >= kv' --check

'flexattn COMMAND --help' lists a command's options.)";

constexpr const char* kBenchExamples = R"(Examples:
  flexattn bench
  flexattn bench llama window --threads 8 --json
  flexattn bench all --list
  flexattn bench llama decode-gqa --neighbours
  flexattn bench llama decode-mqa --simulate 64,192
  flexattn bench --scaling scaling.svg
  flexattn bench --heads 32 --kv-heads 8 --len 4096 --dtype f16 --mask 'q >= kv'
  flexattn bench --q-len 1 --kv-len 32768 --q-offset 32767 --mask 'q - kv < 4096')";

constexpr const char* kRunExamples =
    R"(IN holds q, k and v in f32, bf16 or f16: [batch, heads, length, dim],
[heads, length, dim] or [length, dim]. With --layout blhd the length comes before
the heads. Expressions are Python's, over b, h, q, kv and score, and read any
other tensor of IN by its name.

Examples:
  flexattn run in.safetensors -o out.safetensors --mask 'q >= kv' --check
  flexattn run in.safetensors -o out.safetensors \
      --mask '(q >= kv) & (doc[q] == doc[kv])' --score 'score + slopes[h] * (kv - q)')";

constexpr const char* kMaskExamples = R"(Examples:
  flexattn mask 'q >= kv' --len 1024
  flexattn mask '(abs(q - kv) < 300) | (kv < 64)' --len 4096 --block 64 --svg mask.svg
  flexattn mask 'doc[q] == doc[kv]' --len 4096 --tables in.safetensors)";

// Keeps the text out of a file that was written to standard output.
void print(const std::string& text, const std::string& written_file = "") {
  struct stat file = {};
  struct stat output = {};
  const bool taken = ::stat(written_file.c_str(), &file) == 0 &&
                     ::fstat(STDOUT_FILENO, &output) == 0 && !S_ISCHR(output.st_mode) &&
                     file.st_dev == output.st_dev && file.st_ino == output.st_ino;
  std::fputs(text.c_str(), taken ? stderr : stdout);
}

// CLI11's own conversions take an empty text for an absent one, and read "010" as 8.
template <class Target>
CLI::Option* add_text(CLI::App& app, const std::string& flag, const char* type, Target& target,
                      const std::string& help) {
  const auto store = [&target](const std::string& text) { target = text; };
  return app.add_option_function<std::string>(flag, store, help)->type_name(type);
}

template <class T>
struct Limits {
  T low;
  T high;
};

template <class T>
T parse_number(const std::string& flag, const std::string& text, Limits<T> limits) {
  T value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const bool ok = error == std::errc() && end == text.data() + text.size() && limits.low <= value &&
                  value <= limits.high;
  if (!ok) {
    const std::string wanted = std::is_integral_v<T>
                                   ? concat("an integer from ", limits.low, " to ", limits.high)
                                   : concat("a number from ", limits.low, " to ", limits.high);
    throw CLI::ValidationError(concat(flag, " needs ", wanted, ", not ", io::quote(text)));
  }
  return value;
}

template <class T, class Target>
void add_number(CLI::App& app, const std::string& flag, Target& target, Limits<T> limits,
                const std::string& help) {
  const auto store = [&target, flag, limits](const std::string& text) {
    target = parse_number(flag, text, limits);
  };
  app.add_option_function<std::string>(flag, store, help)
      ->type_name(std::is_integral_v<T> ? "N" : "X");
}

constexpr Limits<std::int64_t> kLength = {1, kMaxPosition};
constexpr Limits<std::int64_t> kIndex = {0, kMaxPosition};
constexpr Limits<std::int64_t> kOffset = {-kMaxPosition, kMaxPosition};

CLI::Option* add_aliases(CLI::App& app, std::vector<std::string>& aliases) {
  return app.add_option("--capture", aliases, "Let expressions read TENSOR as NAME")
      ->type_name("NAME=TENSOR")
      ->allow_extra_args(false);
}

void add_custom_problem(CLI::App& app, CustomProblem& problem) {
  app.option_defaults()->group("A custom problem, in place of names");
  add_number(app, "--batch", problem.batch, kLength, "Batch entries (default: 1)");
  add_number(app, "--heads", problem.heads, kLength, "Query heads (default: 8)");
  add_number(app, "--kv-heads", problem.kv_heads, kLength, "KV heads (default: --heads)");
  add_number(app, "--len", problem.len, kLength, "Queries and keys (default: 2048)");
  add_number(app, "--q-len", problem.q_len, kLength, "Queries, in place of --len");
  add_number(app, "--kv-len", problem.kv_len, kLength, "Keys, in place of --len");
  add_number(app, "--dim", problem.dim, kLength, "The head size (default: 128)");
  add_number(app, "--v-dim", problem.v_dim, kLength, "V's head size (default: --dim)");
  add_text(app, "--dtype", "TYPE", problem.dtype, "bf16 (default), f16 or f32");
  add_text(app, "--products", "NAME", problem.products,
           "What the products may round to: exact, bf16 or int8 (default: exact)");
  add_text(app, "--order", "ORDER", problem.order,
           "In memory: bhld (default), or blhd for [batch, length, heads, dim]");
  add_text(app, "--mask", "EXPR", problem.mask, "Which keys a query sees (default: all)");
  add_text(app, "--score", "EXPR", problem.score, "The score's new value");
  auto* tables =
      add_text(app, "--tables", "FILE", problem.tables, "A safetensors file that EXPR reads");
  add_aliases(app, problem.aliases)->needs(tables);
  add_number(app, "--block", problem.block, kLength, "The mask's block size (default: 128)");
  add_number(app, "--q-block", problem.q_block, kLength, "Queries in a block");
  add_number(app, "--kv-block", problem.kv_block, kLength, "Keys in a block");
  add_number(app, "--q-offset", problem.q_offset, kIndex,
             "The first query's position (default: 0)");
  app.add_flag("--warm", problem.warm, "Leave the inputs in cache, even if memory is the limit");
}

void add_bench_command(CLI::App& app) {
  const auto args = std::make_shared<BenchArguments>();
  CLI::App& bench = *app.add_subcommand("bench", "Time workloads against the hardware's limits");
  bench.add_option(
      "NAME", args->names,
      "Workloads, groups of them, or all, as --list shows them (default: a quick set)");
  bench.add_flag("--neighbours", args->neighbours,
                 "Follow each workload with the shapes next to it, such as llama.len+1");
  bench.add_flag("--list", args->list, "Show the workloads, and time nothing");
  bench.add_flag("--json", args->json, "Print JSON in place of a table");
  add_number(bench, "--threads", args->threads, Limits<int>{0, 4096}, "Threads (default: 0, all)");
  add_text(bench, "--isa", "ISA", args->isa, "The best instruction set to use; `info` lists them");
  add_text(bench, "--gemm", "NAME", args->gemm, kGemmHelp);
  add_number(bench, "--seconds", args->seconds, Limits<double>{0, 3600},
             "Time spent on each workload (default: 1)");
  add_text(bench, "--export", "DIR", args->export_folder,
           "Write the inputs to DIR/NAME.safetensors, and time nothing");
  add_text(bench, "--device", "DEVICE", args->device,
           "cpu (default), or cuda, whose default workloads are the group gpu");
  const auto add_list = [&](const char* flag, std::vector<int>& target, int most,
                            const char* help) {
    const auto store = [&target, flag, most](const std::string& list) {
      target.clear();
      for (std::size_t begin = 0, end = 0; end < list.size() || begin == 0; begin = end + 1) {
        end = std::min(list.find(',', begin), list.size());
        target.push_back(parse_number(flag, list.substr(begin, end - begin), Limits<int>{1, most}));
      }
    };
    return bench.add_option_function<std::string>(flag, store, help)->type_name("N,...");
  };
  add_list("--simulate", args->simulate, 4096, "Predict the speed-up on so many threads")
      ->excludes("--threads", "--export", "--device");
  add_list("--bandwidth", args->bandwidths, 100000,
           "The GB/s of each simulated NUMA node (default: 300, for one)")
      ->needs("--simulate");
  add_text(bench, "--scaling", "SVG", args->scaling,
           "Time from 1 thread to all, and draw the speed-ups in this file")
      ->excludes("--simulate", "--export", "--device");
  add_custom_problem(bench, args->custom);
  bench.footer(kBenchExamples);
  bench.callback([args] { bench_command(*args, stdout, stderr); });
}

void add_run_command(CLI::App& app) {
  const auto args = std::make_shared<RunArguments>();
  CLI::App& run = *app.add_subcommand("run", "Compute attention on a safetensors file");
  add_text(run, "IN", "FILE", args->input, "A safetensors file, index or folder with q, k and v")
      ->required();
  add_text(run, "-o,--output", "FILE", args->output, "Where to write out and lse")->required();
  add_text(run, "--q", "TENSOR", args->q, "The queries' name (default: q)");
  add_text(run, "--k", "TENSOR", args->k, "The keys' name (default: k)");
  add_text(run, "--v", "TENSOR", args->v, "The values' name (default: v)");
  add_text(run, "--layout", "ORDER", args->layout,
           "bhld (default), or blhd for [batch, length, heads, dim]");
  add_text(run, "--mask", "EXPR", args->mask, "Which keys a query sees (default: all)");
  add_text(run, "--score", "EXPR", args->score, "The score's new value");
  add_aliases(run, args->aliases);
  constexpr double kLargest = std::numeric_limits<float>::max();
  add_number(run, "--scale", args->scale, Limits<double>{-kLargest, kLargest},
             "The factor on q.k (default: 1 / sqrt(dim))");
  add_number(run, "--q-offset", args->q_offset, kOffset, "The first query's position (default: 0)");
  add_text(run, "--sinks", "TENSOR", args->sinks, "One more logit for each head");
  add_text(run, "--kv-lens", "TENSOR", args->kv_lens, "How many keys each batch entry has");
  add_number(run, "--threads", args->threads, Limits<int>{0, 4096}, "Threads (default: 0, all)");
  add_text(run, "--gemm", "NAME", args->gemm, kGemmHelp);
  run.add_flag("--out-f32", args->out_f32, "Write out in f32, not in q's dtype");
  run.add_flag("--check", args->check, "Compare with the float64 reference, which is slow");
  run.add_flag("--explain", args->explain, "Show the backend, kernels and schedule");
  add_text(run, "--device", "DEVICE", args->device, "cpu (default), or cuda to compute on a GPU");
  run.footer(kRunExamples);
  run.callback([args] { print(run_command(*args), args->output); });
}

void add_mask_command(CLI::App& app) {
  const auto args = std::make_shared<MaskArguments>();
  CLI::App& mask = *app.add_subcommand("mask", "Draw a mask's full, partial and empty blocks");
  add_text(mask, "EXPR", "", args->mask, "A Python expression over b, h, q and kv")->required();
  add_number(mask, "--len", args->len, kLength, "Queries and keys");
  add_number(mask, "--q-len", args->q_len, kLength, "Queries, in place of --len");
  add_number(mask, "--kv-len", args->kv_len, kLength, "Keys, in place of --len");
  add_number(mask, "--block", args->block, kLength, "The block size (default: 128)");
  add_number(mask, "--q-block", args->q_block, kLength, "Queries in a block");
  add_number(mask, "--kv-block", args->kv_block, kLength, "Keys in a block");
  add_number(mask, "--q-offset", args->q_offset, kOffset,
             "The first query's position (default: 0)");
  add_number(mask, "--batch", args->batch, kIndex, "The batch entry to show (default: 0)");
  add_number(mask, "--head", args->head, kIndex, "The head to show (default: 0)");
  auto* tables =
      add_text(mask, "--tables", "FILE", args->tables, "A safetensors file that EXPR reads");
  add_aliases(mask, args->aliases)->needs(tables);
  add_number(mask, "--cells", args->cells, Limits<std::int64_t>{1, 1024},
             "Scale down to this many cells each way (default: 32; SVG 256)");
  add_text(mask, "--svg", "FILE", args->svg, "Write an SVG picture instead");
  mask.footer(kMaskExamples);
  mask.callback([args] { print(mask_command(*args), args->svg.value_or("")); });
}

void run_tool(int argc, char** argv) {
  CLI::App app("FlexAttention for CPU servers: programmable, fused, block-sparse attention",
               "flexattn");
  app.set_version_flag("--version", "flexattn " FLEXATTN_VERSION);
  app.require_subcommand(0, 1);
  add_bench_command(app);
  add_run_command(app);
  add_mask_command(app);
  app.add_subcommand("info", "Show the version, instruction set and backends")->callback([] {
    print(info_command());
  });
  // Last, since a command takes over the footer that it finds.
  app.footer(kExamples);

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      print(app.help());
    }
  } catch (const CLI::Success& help_or_version) {
    app.exit(help_or_version);
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    throw std::runtime_error("cannot write to standard output");
  }
}

void end_without_leftovers(int signal) {
  io::remove_temporary_file();
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void handle_signals() {
  // Past `ulimit -f`, a write then fails and is cleaned up, where it would kill the process.
  std::signal(SIGXFSZ, SIG_IGN);
  for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
    // As under nohup.
    if (std::signal(signal, end_without_leftovers) == SIG_IGN) {
      std::signal(signal, SIG_IGN);
    }
  }
}

int report(const std::string& message, int status) {
  std::fprintf(stderr, "flexattn: %s\n", io::printable(message).c_str());
  return status;
}

}  // namespace
}  // namespace flexattn::cli

int main(int argc, char** argv) {
  namespace cli = flexattn::cli;
  cli::handle_signals();
  try {
    cli::run_tool(argc, argv);
    return 0;
  } catch (const CLI::ParseError& error) {
    return cli::report(error.what() + std::string(" (see --help)"), cli::kBadUsage);
  } catch (const std::bad_alloc&) {
    return cli::report("out of memory", cli::kFailure);
  } catch (const std::exception& error) {
    return cli::report(error.what(), cli::kFailure);
  }
}
