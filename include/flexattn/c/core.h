#pragma once

/// @file
/// Part of flexattn/c_api.h: errors, tensors, and where calls run.

#include <stdint.h>

#include "flexattn/export.h"

#ifdef __cplusplus
extern "C" {
#endif

// ---- Errors and strings

/// FLEXATTN_OK, or the kind of a failure.
typedef uint32_t flexattn_status;
/// The statuses, as in flexattn::ErrorCode.
enum {
  FLEXATTN_OK = 0,                ///< The call succeeded.
  FLEXATTN_INVALID_ARGUMENT = 1,  ///< A pointer, shape, dtype, length, index or option is wrong.
  FLEXATTN_BAD_EXPRESSION = 2,    ///< A mod does not parse, or its types do not fit.
  FLEXATTN_MOD_FAULT = 3,         ///< A mod used an out-of-range read or a zero integer divisor.
  FLEXATTN_LIMIT_EXCEEDED = 4,
  FLEXATTN_OUT_OF_MEMORY = 5,
  FLEXATTN_UNSUPPORTED = 6,  ///< No backend can do this, or an option is of a later release.
  FLEXATTN_BAD_FILE = 7,
  FLEXATTN_CACHE_FULL = 8,
  FLEXATTN_DEVICE_FAILURE = 9,
  FLEXATTN_INTERNAL_ERROR = 100  ///< A fault of the library, or an exception from a callback.
};

/// It is the caller's, so it does not matter which thread reads it, and there is nothing to free.
typedef struct flexattn_error {
  flexattn_status status;  ///< What the call returned.
  char message[1020];      ///< UTF-8 that ends in NUL. A longer message is cut short.
} flexattn_error;

/// For example "invalid_argument". Never free it.
FLEXATTN_API const char* flexattn_status_name(flexattn_status status);
/// Frees a string that a function returned through a `char**`.
FLEXATTN_API void flexattn_string_free(char* text);

// ---- Tensors

/// The dtypes, as in flexattn::DType.
enum {
  FLEXATTN_F32 = 1,
  FLEXATTN_BF16 = 2,
  FLEXATTN_F16 = 3,
  FLEXATTN_F64 = 4,
  FLEXATTN_BOOL = 5,  ///< One byte.
  FLEXATTN_I8 = 6,
  FLEXATTN_I16 = 7,
  FLEXATTN_I32 = 8,
  FLEXATTN_I64 = 9,
  FLEXATTN_U8 = 10,
  FLEXATTN_U16 = 11,
  FLEXATTN_U32 = 12,
  FLEXATTN_FP8_E4M3 = 13,
  /// ggml's blocks of 32. Sizes and strides count values. The last stride is 1, and the last size
  /// and the other strides are multiples of 32.
  FLEXATTN_Q8_0 = 14,
  FLEXATTN_Q4_0 = 15  ///< The same, with 4 bits for each value.
};
/// Where a tensor's memory lies, as in flexattn::DeviceType.
enum { FLEXATTN_DEVICE_CPU = 0, FLEXATTN_DEVICE_CUDA = 1 };
/// The bits of a tensor's `flags`.
enum {
  FLEXATTN_STRIDED = 1,   ///< `strides` applies. Without this it is all zero, and means row-major.
  FLEXATTN_READ_ONLY = 2  ///< Refused as an output.
};
enum {
  FLEXATTN_MAX_RANK = 8  ///< The most dimensions that a tensor has.
};

/// A reference that keeps memory alive.
typedef struct flexattn_owner flexattn_owner;

/// A view of memory. All zero, it is no tensor: what an unset option holds.
typedef struct flexattn_tensor {
  void* data;                          ///< Aligned to the element size.
  uint32_t dtype;                      ///< FLEXATTN_F32, for example.
  uint32_t rank;                       ///< The number of dimensions.
  int64_t sizes[FLEXATTN_MAX_RANK];    ///< The first `rank` count.
  int64_t strides[FLEXATTN_MAX_RANK];  ///< In elements, of any sign.
  uint64_t flags;                      ///< FLEXATTN_STRIDED, FLEXATTN_READ_ONLY
  uint32_t device;                     ///< FLEXATTN_DEVICE_CPU or FLEXATTN_DEVICE_CUDA.
  int32_t device_index;                ///< Which GPU. -1 is the current one.
  /// Optional. A mod, plan or store that keeps the view then takes a reference of its own.
  flexattn_owner* owner;
} flexattn_tensor;

/// Frees the memory that an owner stands for.
typedef void (*flexattn_release_function)(void* user);
/// `release(user)` runs once, on the thread that drops the last reference, but not if this fails.
FLEXATTN_API flexattn_status flexattn_owner_create(flexattn_release_function release, void* user,
                                                   flexattn_owner** owner, flexattn_error* error);
/// Drops the caller's reference.
FLEXATTN_API void flexattn_owner_free(flexattn_owner* owner);

/// Makes a row-major host tensor of zeros. This, and each function that "makes" a tensor, gives it
/// an owner: pass it to flexattn_tensor_release.
FLEXATTN_API flexattn_status flexattn_tensor_zeros(uint32_t dtype, uint32_t rank,
                                                   const int64_t* sizes, flexattn_tensor* tensor,
                                                   flexattn_error* error);
/// Frees the tensor's `owner`, if any, and zeroes the struct.
FLEXATTN_API void flexattn_tensor_release(flexattn_tensor* tensor);
/// Copies between host tensors of equal sizes, converting the dtype.
FLEXATTN_API flexattn_status flexattn_tensor_copy(const flexattn_tensor* from,
                                                  const flexattn_tensor* to, flexattn_error* error);

// ---- Where calls run

/// The backends, as in flexattn::Backend.
enum { FLEXATTN_BACKEND_CPU = 1, FLEXATTN_BACKEND_REFERENCE = 2, FLEXATTN_BACKEND_CUDA = 3 };
/// The instruction sets, as in flexattn::Isa.
enum {
  FLEXATTN_ISA_PORTABLE = 1,
  FLEXATTN_ISA_NEON = 2,
  FLEXATTN_ISA_AVX2 = 3,
  FLEXATTN_ISA_AVX512 = 4,
  FLEXATTN_ISA_AVX512_BF16 = 5,
  FLEXATTN_ISA_AMX = 6,
  FLEXATTN_ISA_AVX512_VNNI = 7,
  FLEXATTN_ISA_NEON_DOT = 8,
  FLEXATTN_ISA_NEON_BF16 = 9
};
/// Whose code multiplies matrices, as in flexattn::GemmProvider.
enum { FLEXATTN_GEMM_BUILTIN = 1, FLEXATTN_GEMM_ONEDNN = 2 };
/// The GPU's kernels, as in flexattn::CudaKernel.
enum { FLEXATTN_CUDA_PORTABLE = 1, FLEXATTN_CUDA_HOPPER = 2 };

/// The caller's threads, in place of the library's own.
typedef struct flexattn_pool flexattn_pool;
/// One thread's share of a call.
typedef void (*flexattn_task)(void* context, int32_t index);
/// Calls `task(context, i)` once for each i in [0, count), on any threads and in any order, and
/// returns when all have finished. `count` is at most the pool's `threads`.
/// The calling thread runs any task that has not started by then. It must not `longjmp`.
typedef void (*flexattn_run_function)(void* user, int32_t count, flexattn_task task, void* context);

/// `user` must outlive the pool, and any plan made with it.
FLEXATTN_API flexattn_status flexattn_pool_create(int32_t threads, flexattn_run_function run,
                                                  void* user, flexattn_pool** pool,
                                                  flexattn_error* error);
/// Frees the handle. The threads are the caller's.
FLEXATTN_API void flexattn_pool_free(flexattn_pool* pool);

/// Unless `use` is 0, all calls without a pool run on the calling thread's OpenMP team. That is
/// faster in a program that opens OpenMP regions between its calls.
FLEXATTN_API void flexattn_use_openmp_threads(int32_t use);

/// Where a call runs, as in flexattn::Execution.
typedef struct flexattn_execution {
  uint64_t struct_size;
  int64_t threads;  ///< At most this many.
  const flexattn_pool* pool;
  uint32_t backend;      ///< FLEXATTN_BACKEND_*
  uint32_t max_isa;      ///< FLEXATTN_ISA_*
  uint32_t gemm;         ///< FLEXATTN_GEMM_*
  uint32_t cuda_kernel;  ///< FLEXATTN_CUDA_*
  void* stream;          ///< A cudaStream_t.
} flexattn_execution;

/// What the library can use on this machine. A set has the bit `1 << x` for each such constant x.
typedef struct flexattn_system_info {
  uint64_t struct_size;
  int32_t threads;          ///< The default thread count.
  uint32_t backends;        ///< The set of backends.
  uint32_t isas;            ///< The set of instruction sets.
  uint32_t best_isa;        ///< The one that calls take by default.
  uint32_t gemm_providers;  ///< The set of providers.
  uint32_t best_gemm;       ///< The preferred one.
} flexattn_system_info;

/// The library's version, as "major.minor.patch". Never free it.
FLEXATTN_API const char* flexattn_version(void);
/// Describes this build and this machine.
FLEXATTN_API flexattn_status flexattn_get_system_info(flexattn_system_info* info,
                                                      flexattn_error* error);
/// What the backend runs on, or why it is not available.
FLEXATTN_API flexattn_status flexattn_backend_detail(uint32_t backend, char** text,
                                                     flexattn_error* error);

#ifdef __cplusplus
}
#endif
