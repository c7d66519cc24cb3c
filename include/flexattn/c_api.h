#pragma once

/// @file
/// The C API, for C99 and for bindings. Each function is the C++ one of the like name, whose header
/// gives its tensors' sizes and its rules for threads. These conventions hold throughout:
///
/// - A function that can fail returns a status, and takes a `flexattn_error*` last. On failure it
///   fills that in, unless it is NULL, and leaves its result parameters as they were.
/// - A struct that starts with `struct_size` may grow. Zero it, and set that field to its sizeof.
///   Zero means the default in every other field, and a NULL pointer to options means all defaults.
/// - Structs, arrays and strings are read during the call alone. Strings are UTF-8 and end in NUL.
/// - Handles hold on to what they need of each other, so free them in any order. Freeing NULL does
///   nothing. A tensor's memory is borrowed, unless the tensor has an owner.
/// - A struct that is smaller than the library's has zeros in its missing fields, and only its own
///   are written. A larger one is FLEXATTN_UNSUPPORTED, unless its extra fields are zero.
/// - Null and misaligned pointers, constants, flags, ranks and counts are checked. A dangling
///   pointer, or a buffer that is smaller than its description, cannot be.
/// - Every number and layout here is stable.

#include "flexattn/c/attention.h"
#include "flexattn/c/cache.h"
#include "flexattn/c/core.h"
#include "flexattn/c/layer.h"
#include "flexattn/c/masks.h"
#include "flexattn/c/weights.h"
