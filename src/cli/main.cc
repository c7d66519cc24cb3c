// The command line: every flag is defined here, and the commands take plain structs.

#include <CLI/CLI.hpp>

#include <cstdio>
#include <exception>

int main(int argc, char** argv) {
  try {
    CLI::App app("FlexAttention for CPU servers", "flexattn");
    app.set_version_flag("--version", "flexattn " FLEXATTN_VERSION);
    app.require_subcommand(0, 1);

    try {
      app.parse(argc, argv);
    } catch (const CLI::Success& request) {
      return app.exit(request);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "flexattn: %s\n", error.what());
    return 1;
  }
}
