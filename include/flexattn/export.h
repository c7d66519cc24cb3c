#pragma once

/// Marks a symbol of the public API. Everything else in the library is hidden.
#define FLEXATTN_API __attribute__((visibility("default")))
