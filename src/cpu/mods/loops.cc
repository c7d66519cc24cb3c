#include "cpu/mods/loops.h"

#include "templates/simd/highway.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/mods/loops.cc"
#include <hwy/foreach_target.h>
// Only after foreach_target.h.
#include <hwy/highway.h>

#include "cpu/mods/long_loops-inl.h"
#include "cpu/mods/loops-inl.h"
#include "cpu/mods/table_loops-inl.h"

namespace flexattn::cpu::HWY_NAMESPACE {
constexpr ModLoops kModLoops{find_loop,  exact_loop,   fused_loop, settle,
                             to_longs,   run_on_longs, read_table, transpose_table,
                             dot_tables, dot_doubles,  to_bits,    compare_to_bits};
}  // namespace flexattn::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace flexattn::cpu {
const ModLoops& mod_loops(Isa isa) { return *FLEXATTN_FOR_ISA(isa, kModLoops); }
}  // namespace flexattn::cpu
#endif
