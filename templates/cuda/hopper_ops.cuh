#pragma once

// Hopper's instructions: barriers in shared memory, TMA and wgmma.

#include "elements.cuh"

namespace flexattn::cuda::kernel {

// A phase ends when its arrivals have come and the bytes that it expects have landed.
class Barrier {
 public:
  __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(address()), "r"(arrivals));
  }

  __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address()) : "memory");
  }

  __forceinline__ void arrive(int times) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(address()), "r"(times)
                 : "memory");
  }

  __forceinline__ void expect_bytes(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(address())
                 : "memory");
  }

  // Until the phase of this parity has ended. A new barrier has just ended an odd one.
  __forceinline__ void wait(u32 parity) {
    asm volatile(
        "{ .reg .pred over;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
        "@!over bra again; }"
        :
        : "r"(address()), "r"(parity)
        : "memory");
  }

  __forceinline__ u32 address() const { return shared_address(&state_); }

 private:
  unsigned long long state_;
};

// Orders ordinary accesses to shared memory with those of TMA and wgmma.
__forceinline__ void fence_async() {
  asm volatile("fence.proxy.async.shared::cta;" : : : "memory");
}

struct BoxOrigin {
  int column;
  int token;
  int head;
  int outer;
};

__forceinline__ void copy_box(char* to, const TensorMap& map, BoxOrigin at, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(shared_address(to)), "l"(&map), "r"(at.column), "r"(at.token),
        "r"(at.head * map.by_head), "r"(at.outer * map.by_request), "r"(barrier.address())
      : "memory");
}

__forceinline__ void prefetch_box(const TensorMap& map, BoxOrigin at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(&map), "r"(at.column), "r"(at.token), "r"(at.head * map.by_head),
                 "r"(at.outer * map.by_request));
}

// How wgmma finds a swizzled tile: groups of 8 rows lie 1024 bytes apart, and panels `panel_bytes`.
class Descriptor {
 public:
  __forceinline__ Descriptor(const char* tile, int panel_bytes)
      : low_((shared_address(tile) & 0x3ffff) >> 4 | panel_bytes >> 4 << 16) {}

  __forceinline__ unsigned long long at(int offset) const {
    constexpr unsigned long long kHigh = 1ULL << 62 | 1024ULL >> 4 << 32;
    return kHigh | (low_ + (offset >> 4));
  }

 private:
  u32 low_;
};

__forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
__forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory");
}

// Keeps the compiler from moving uses of these registers across this point.
template <int kCount>
__forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("" : "+f"(registers[i]) : : "memory");
  }
}

// Until all but the last `kPending` groups of products are done, those into `results` among them.
template <int kPending, int kCount>
__forceinline__ void await_products(float (&results)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kPending) : "memory");
  pin(results);
}

// clang-format off
#define FLEXATTN_SUMS_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define FLEXATTN_SUMS_16(c, i) \
  FLEXATTN_SUMS_4(c, i), FLEXATTN_SUMS_4(c, i + 4), FLEXATTN_SUMS_4(c, i + 8), \
  FLEXATTN_SUMS_4(c, i + 12)
#define FLEXATTN_SUMS_32(c, i) FLEXATTN_SUMS_16(c, i), FLEXATTN_SUMS_16(c, i + 16)
#define FLEXATTN_SUMS_64(c, i) FLEXATTN_SUMS_32(c, i), FLEXATTN_SUMS_32(c, i + 32)
#define FLEXATTN_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FLEXATTN_LIST_32 FLEXATTN_LIST_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FLEXATTN_LIST_64 FLEXATTN_LIST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FLEXATTN_WGMMA(columns, list, operands, adds, layouts) \
  "{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n" \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." FLEXATTN_OPERANDS \
  " {" list "}, " operands ", adds, 1, 1, " layouts "; }"

#define FLEXATTN_MULTIPLY_TILES(columns, count, operands) \
  if (kColumns == columns && adds) { \
    asm volatile(FLEXATTN_WGMMA(columns, FLEXATTN_LIST_##count, operands, "1", "0, 0") \
                 : FLEXATTN_SUMS_##count("+f", 0) : "l"(a), "l"(b)); \
  } else if (kColumns == columns) { \
    asm volatile(FLEXATTN_WGMMA(columns, FLEXATTN_LIST_##count, operands, "0", "0, 0") \
                 : FLEXATTN_SUMS_##count("=f", 0) : "l"(a), "l"(b)); \
  }

// d[64 x kColumns] = a[64 x 16] b[kColumns x 16]^T, plus d if `adds`, which is a constant.
template <int kColumns>
__forceinline__ void multiply_tiles(float* d, unsigned long long a, unsigned long long b, bool adds) {
  static_assert(kColumns == 32 || kColumns == 64 || kColumns == 128);
  FLEXATTN_MULTIPLY_TILES(32, 16, "%16, %17")
  FLEXATTN_MULTIPLY_TILES(64, 32, "%32, %33")
  FLEXATTN_MULTIPLY_TILES(128, 64, "%64, %65")
}

// d[64 x kColumns] = a[64 x 16] b[16 x kColumns], plus d if `adds`, with `a` in registers.
template <int kColumns>
__forceinline__ void multiply_weights(float* d, const u32* a, unsigned long long b, int adds) {
  if constexpr (kColumns == 128) {
    asm volatile(FLEXATTN_WGMMA(128, FLEXATTN_LIST_64, "{%64, %65, %66, %67}, %68", "%69", "1")
                 : FLEXATTN_SUMS_64("+f", 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
  } else {
    static_assert(kColumns == 64);
    asm volatile(FLEXATTN_WGMMA(64, FLEXATTN_LIST_32, "{%32, %33, %34, %35}, %36", "%37", "1")
                 : FLEXATTN_SUMS_32("+f", 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));
  }
}
// clang-format on

}  // namespace flexattn::cuda::kernel
