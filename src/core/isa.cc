#include "core/isa.h"

#include "core/fork.h"
#include "templates/simd/highway.h"
// Only after the settings above.
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "core/check.h"

#if HWY_ARCH_X86_64
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif HWY_ARCH_ARM_A64
#include <sys/auxv.h>
#endif

namespace flexattn {
namespace {

#if HWY_ARCH_X86_64
bool has_avx512() { return __builtin_cpu_supports("x86-64-v4"); }

bool has_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

// Only Cooper Lake has the first without the second, and its f32 products are as fast.
bool has_avx512_bf16() {
  return has_vnni() && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi");
}

bool request_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;  // In EDX of CPUID's leaf 7.
  constexpr int kRequestPermission = 0x1023;               // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;                            // XFEATURE_XTILEDATA
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

// Linux must let a process use the tiles. The first call asks for that, which makes the whole
// process's signal frames larger.
bool has_amx() {
  return has_avx512_bf16() && made_once([] { return request_amx(); });
}

// Intel's cores run vdpbf16ps at half the rate of f32 products.
bool bf16_vectors_are_slow() { return __builtin_cpu_is("intel"); }
#else
bool bf16_vectors_are_slow() { return false; }
#endif

#if HWY_ARCH_ARM_A64
bool has_neon_dot() { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
bool has_neon_bf16() { return has_neon_dot() && (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0; }
#endif

// The compiler is asked and not Highway, so that a program needs none of Highway's libraries.
bool has_instructions(Isa isa) {
  switch (isa) {
#if HWY_ARCH_X86_64
    case Isa::amx:
      return has_amx();
    case Isa::avx512_bf16:
      return has_avx512_bf16();
    case Isa::avx512_vnni:
      return has_vnni();
    case Isa::avx512:
      return has_avx512();
    case Isa::avx2:
      return __builtin_cpu_supports("x86-64-v3");
#elif HWY_ARCH_ARM_A64
    case Isa::neon_bf16:
      return has_neon_bf16();
    case Isa::neon_dot:
      return has_neon_dot();
#endif
    default:
      return isa == Isa::neon || isa == Isa::portable;
  }
}

struct IsaInfo {
  Isa isa;
  std::string_view name;
  std::int64_t target;  // Highway's, which `has_instructions` adds to.
};

// Best first. A set has all the instructions of the later ones with the same target.
constexpr auto kIsas = std::to_array<IsaInfo>({{Isa::amx, "amx", HWY_AVX3},
                                               {Isa::avx512_bf16, "avx512_bf16", HWY_AVX3},
                                               {Isa::avx512_vnni, "avx512_vnni", HWY_AVX3},
                                               {Isa::avx512, "avx512", HWY_AVX3},
                                               {Isa::avx2, "avx2", HWY_AVX2},
                                               {Isa::neon_bf16, "neon_bf16", HWY_NEON},
                                               {Isa::neon_dot, "neon_dot", HWY_NEON},
                                               {Isa::neon, "neon", HWY_NEON},
                                               {Isa::portable, "portable", HWY_EMU128}});

const IsaInfo* find(Isa isa) {
  const auto* info = std::ranges::find(kIsas, isa, &IsaInfo::isa);
  require(info != kIsas.end(), "unknown instruction set number ", static_cast<int>(isa));
  return info;
}

bool runs(const IsaInfo& info) {
  return (info.target & (HWY_TARGETS | HWY_EMU128)) != 0 && has_instructions(info.isa);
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
                        process_cap() == &info || has_instructions(Isa::amx));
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

bool extends(Isa isa, Isa base) {
  return find(isa)->target == find(base)->target && find(isa) <= find(base);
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
