#include "cuda/nvrtc_library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <nvrtc.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <future>
#include <optional>
#include <system_error>
#include <vector>

#include "core/check.h"
#include "cuda/device.h"
#include "cuda/templates.h"

namespace flexattn::cuda {
namespace {

// clang-format off
#define FLEXATTN_NVRTC_FUNCTIONS(X) \
  X(nvrtcVersion) X(nvrtcGetErrorString) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN) X(nvrtcGetPTXSize) X(nvrtcGetPTX) \
  X(nvrtcGetNumSupportedArchs) X(nvrtcGetSupportedArchs)
// clang-format on

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = std::max(13, CUDA_VERSION / 1000);

struct Nvrtc {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a member's name.
#define FLEXATTN_MEMBER(function) decltype(&::function) function = nullptr;
  FLEXATTN_NVRTC_FUNCTIONS(FLEXATTN_MEMBER)
#undef FLEXATTN_MEMBER

  int major = 0;
  std::string version;
  std::vector<int> capabilities;  // That it knows, in ascending order.
  std::string failure;
};

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Where Python's packages lie: around any loaded module, such as PyTorch's or ours, and in the
// active environment.
std::vector<std::string> site_packages() {
  std::vector<const char*> loaded(4096);
  auto rest = std::span(loaded);
  // The callback must not throw, so it fills memory that is already there.
  dl_iterate_phdr(
      [](dl_phdr_info* info, std::size_t /*size*/, void* context) {
        auto& room = *static_cast<std::span<const char*>*>(context);
        room.front() = info->dlpi_name;
        room = room.subspan(1);
        return room.empty() ? 1 : 0;
      },
      &rest);
  loaded.resize(loaded.size() - rest.size());
  std::vector<std::string> folders;
  constexpr std::string_view kMark = "-packages/";
  for (const std::string_view path : loaded) {
    if (const std::size_t at = path.find(kMark); at != std::string_view::npos) {
      const std::string folder(path.substr(0, at + kMark.size()));
      if (std::ranges::find(folders, folder) == folders.end()) {
        folders.push_back(folder);
      }
    }
  }
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    const std::string root = variable(name);
    glob_t found = {};
    if (!root.empty() &&
        glob((root + "/lib/python3*/site-packages/").c_str(), 0, nullptr, &found) == 0) {
      folders.insert(folders.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    }
    globfree(&found);
  }
  return folders;
}

// Each ends in a slash, but for the first, which leaves the search to the dynamic loader.
std::vector<std::string> folders_for(int major) {
  std::vector<std::string> folders = {""};
  for (const std::string& site : site_packages()) {
    folders.push_back(concat(site, "nvidia/cu", major, "/lib/"));
    folders.push_back(site + "nvidia/cuda_nvrtc/lib/");
  }
  for (const std::string& root :
       {variable("CUDA_HOME"), variable("CUDA_PATH"), variable("CONDA_PREFIX"),
        std::string(FLEXATTN_CUDA_TOOLKIT), std::string("/usr/local/cuda")}) {
    if (!root.empty()) {
      folders.push_back(root + "/lib64/");
      folders.push_back(root + "/lib/");
    }
  }
  return folders;
}

Nvrtc resolve(void* library) {
  Nvrtc nvrtc;
#define FLEXATTN_RESOLVE(function)                                                        \
  nvrtc.function = reinterpret_cast<decltype(nvrtc.function)>(dlsym(library, #function)); \
  if (nvrtc.function == nullptr) {                                                        \
    nvrtc.failure = "the NVRTC library has no " #function;                                \
    return nvrtc;                                                                         \
  }
  FLEXATTN_NVRTC_FUNCTIONS(FLEXATTN_RESOLVE)
#undef FLEXATTN_RESOLVE
  int minor = 0;
  nvrtc.nvrtcVersion(&nvrtc.major, &minor);
  nvrtc.version = concat(nvrtc.major, ".", minor);
  int count = 0;
  nvrtc.nvrtcGetNumSupportedArchs(&count);
  nvrtc.capabilities.resize(count);
  nvrtc.nvrtcGetSupportedArchs(nvrtc.capabilities.data());

  // NVRTC opens this by its bare name, which fails outside the loader's path unless it is loaded.
  if (Dl_info info = {}; dladdr(reinterpret_cast<void*>(nvrtc.nvrtcVersion), &info) != 0) {
    const std::string_view path = info.dli_fname;
    const std::string builtins =
        concat(path.substr(0, path.rfind('/') + 1), "libnvrtc-builtins.so.", nvrtc.version);
    dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  }
  return nvrtc;
}

bool knows_every_gpu(const Nvrtc& nvrtc) {
  if (nvrtc.capabilities.empty()) {
    return false;
  }
  for (int device = 0; driver_failure().empty() && device < driver().devices; ++device) {
    const int capability = properties(device).capability;
    if (capability >= kOldestCapability &&
        !std::ranges::binary_search(nvrtc.capabilities, capability)) {
      return false;
    }
  }
  return true;
}

Nvrtc failed(std::string reason) {
  Nvrtc nvrtc;
  nvrtc.failure = std::move(reason);
  return nvrtc;
}

Nvrtc load_named(const std::string& path, int newest) {
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return failed(concat("FLEXATTN_NVRTC does not load: ", dlerror()));
  }
  Nvrtc nvrtc = resolve(library);
  if (nvrtc.failure.empty() && nvrtc.major < kOldestMajor) {
    return failed(concat("FLEXATTN_NVRTC is NVRTC ", nvrtc.version, ", but 12.0 is needed"));
  }
  if (driver_failure().empty() && nvrtc.major > newest) {
    return failed(concat("FLEXATTN_NVRTC is NVRTC ", nvrtc.version,
                         ", but the driver runs only what is compiled for CUDA ", newest));
  }
  return nvrtc;
}

// The first that knows every GPU, or else the first.
Nvrtc load() {
  // A driver runs the cubins of its own major version, and of older ones.
  const int newest = driver_failure().empty() ? driver().version / 1000 : kNewestMajor;
  if (const std::string path = variable("FLEXATTN_NVRTC"); !path.empty()) {
    return load_named(path, newest);
  }
  std::optional<Nvrtc> first;
  for (int major = newest; major >= kOldestMajor; --major) {
    for (const std::string& folder : folders_for(major)) {
      const std::string path = concat(folder, "libnvrtc.so.", major);
      if (void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
        Nvrtc nvrtc = resolve(library);
        if (knows_every_gpu(nvrtc)) {
          return nvrtc;
        }
        first = first.value_or(nvrtc);
      }
    }
  }
  return first.value_or(
      failed(concat("libnvrtc.so.", newest,
                    " was not found: install NVRTC, or set FLEXATTN_NVRTC to the library's path")));
}

const Nvrtc& loaded() {
  static const Nvrtc* const kLoaded = new Nvrtc(load());
  return *kLoaded;
}

const Nvrtc& usable() {
  if (!loaded().failure.empty()) {
    fail(ErrorCode::unsupported, "no GPU kernel can be compiled: ", loaded().failure);
  }
  return loaded();
}

void check_nvrtc(nvrtcResult result, const std::string& log = "") {
  if (result != NVRTC_SUCCESS) {
    fail(result == NVRTC_ERROR_OUT_OF_MEMORY ? ErrorCode::out_of_memory : ErrorCode::device_failure,
         "compiling a GPU kernel failed: ", usable().nvrtcGetErrorString(result),
         log.empty() ? "" : "\n", log);
  }
}

// What to make PTX for in place of an `architecture` that NVRTC does not know, or 0.
int ptx_capability(std::string_view architecture) {
  int wanted = 0;
  if (architecture.starts_with("sm_")) {
    std::from_chars(architecture.data() + 3, architecture.data() + architecture.size(), wanted);
  }
  int nearest = 0;
  for (const int capability : usable().capabilities) {
    nearest = capability <= wanted ? capability : nearest;
  }
  return nearest < wanted ? nearest : 0;
}

}  // namespace

const std::string& nvrtc_failure() { return loaded().failure; }

std::string nvrtc_version() { return usable().version; }

bool nvrtc_knows(int capability) {
  return std::ranges::binary_search(usable().capabilities, capability);
}

Compiled run_nvrtc(const Source& source) {
  const Nvrtc& nvrtc = usable();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Template& file : templates()) {
    names.push_back(file.name);
    texts.push_back(file.text);
  }
  const int ptx = ptx_capability(source.architecture);
  const std::string architecture =
      "--gpu-architecture=" + (ptx > 0 ? concat("compute_", ptx) : source.architecture);
  std::vector<const char*> options = {architecture.c_str(), "--std=c++20", "-default-device"};
  for (const std::string& option : source.options) {
    options.push_back(option.c_str());
  }

  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtc.nvrtcCreateProgram(&program, source.text.c_str(), "kernel.cu",
                                       static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<nvrtcProgram, decltype(nvrtc.nvrtcDestroyProgram)> owner(
      &program, nvrtc.nvrtcDestroyProgram);
  nvrtcResult result = NVRTC_SUCCESS;
  try {
    // NVRTC recurses deeply, and the caller's stack may be small.
    result = std::async(std::launch::async, nvrtc.nvrtcCompileProgram, program,
                        static_cast<int>(options.size()), options.data())
                 .get();
  } catch (const std::system_error& error) {
    fail(ErrorCode::out_of_memory,
         "no thread can be started to compile a GPU kernel: ", error.what());
  }

  Compiled compiled;
  std::size_t size = 0;
  check_nvrtc(nvrtc.nvrtcGetProgramLogSize(program, &size));
  compiled.log.resize(size);
  check_nvrtc(nvrtc.nvrtcGetProgramLog(program, compiled.log.data()));
  std::erase(compiled.log, '\0');
  check_nvrtc(result, compiled.log);
  check_nvrtc((ptx > 0 ? nvrtc.nvrtcGetPTXSize : nvrtc.nvrtcGetCUBINSize)(program, &size));
  compiled.cubin.resize(size);
  check_nvrtc((ptx > 0 ? nvrtc.nvrtcGetPTX : nvrtc.nvrtcGetCUBIN)(program, compiled.cubin.data()));
  return compiled;
}

}  // namespace flexattn::cuda
