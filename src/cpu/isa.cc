#include "cpu/isa.h"

#include "core/fork.h"
#include "templates/highway.h"
// Only after the settings above.
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "core/check.h"
#include "cpu/amx.h"

namespace flexattn {
namespace {

struct IsaInfo {
  Isa isa;
  std::string_view name;
  std::int64_t target;
};

// Best first.
constexpr auto kIsas = std::to_array<IsaInfo>({{Isa::amx, "amx", HWY_AVX3},
                                               {Isa::avx512_bf16, "avx512_bf16", HWY_AVX3},
                                               {Isa::avx512, "avx512", HWY_AVX3},
                                               {Isa::avx2, "avx2", HWY_AVX2},
                                               {Isa::neon, "neon", HWY_NEON},
                                               {Isa::portable, "portable", HWY_EMU128}});

const IsaInfo* find(Isa isa) {
  const auto* info = std::ranges::find(kIsas, isa, &IsaInfo::isa);
  require(info != kIsas.end(), "unknown instruction set number ", static_cast<int>(isa));
  return info;
}

bool has_native_bf16() {
#if HWY_ARCH_X86
  // Only Cooper Lake has the first without the second, and its f32 products are as fast.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

// Intel's cores run vdpbf16ps at half the rate of f32 products.
bool bf16_vectors_are_slow() {
#if HWY_ARCH_X86
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool runs(const IsaInfo& info) {
  const std::int64_t targets =
      made_once([] { return (hwy::SupportedTargets() & HWY_TARGETS) | HWY_EMU128; });
  return (info.target & targets) != 0 && (!cpu::multiplies_bf16(info.isa) || has_native_bf16()) &&
         (info.isa != Isa::amx || cpu::amx_is_granted());
}

const IsaInfo* read_process_cap() {
  const char* value = std::getenv("FLEXATTN_MAX_ISA");
  if (value == nullptr || *value == '\0') {
    return kIsas.begin();
  }
  std::string name = value;
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto* info = std::ranges::find(kIsas, name, &IsaInfo::name);
  if (info == kIsas.end()) {
    std::string known;
    for (const IsaInfo& each : kIsas) {
      known += concat(known.empty() ? "" : ", ", each.name);
    }
    fail(ErrorCode::invalid_argument, "FLEXATTN_MAX_ISA is '", value, "', but must be one of ",
         known);
  }
  return info;
}

const IsaInfo* process_cap() {
  return made_once([] { return read_process_cap(); });
}

// Where AMX is refused, slow bf16 vectors are no fallback, unless FLEXATTN_MAX_ISA names them.
bool is_usable(const IsaInfo& info) {
  return runs(info) && (info.isa != Isa::avx512_bf16 || !bf16_vectors_are_slow() ||
                        process_cap() == &info || cpu::amx_is_granted());
}

}  // namespace

std::string_view to_string(Isa isa) { return find(isa)->name; }

namespace cpu {

// Zen 5, the first of AMD's cores with vp2intersect, drops most software prefetches when it is
// busy. It depends on its own prefetcher, which starts slowly after each jump.
bool prefers_unbroken_streams() {
#if HWY_ARCH_X86
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512vp2intersect");
#else
  return false;
#endif
}

std::vector<Isa> usable_isas() {
  std::vector<Isa> isas;
  for (const IsaInfo* info = process_cap(); info != kIsas.end(); ++info) {
    if (is_usable(*info)) {
      isas.push_back(info->isa);
    }
  }
  return isas;
}

Isa best_isa(std::optional<Isa> cap) {
  const IsaInfo* first = cap ? std::max(find(*cap), process_cap()) : process_cap();
  return std::find_if(first, kIsas.end(), is_usable)->isa;
}

}  // namespace cpu
}  // namespace flexattn
