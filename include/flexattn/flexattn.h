#pragma once

/// @namespace flexattn
/// The whole C++ API, which flexattn/flexattn.h declares. Start at attention().

#include "flexattn/additive_mask.h"
#include "flexattn/attention.h"
#include "flexattn/block_mask.h"
#include "flexattn/constants.h"
#include "flexattn/dtype.h"
#include "flexattn/error.h"
#include "flexattn/execution.h"
#include "flexattn/expr.h"
#include "flexattn/gradients.h"
#include "flexattn/kv_cache.h"
#include "flexattn/layer.h"
#include "flexattn/linear.h"
#include "flexattn/masks.h"
#include "flexattn/merge.h"
#include "flexattn/mods.h"
#include "flexattn/ragged.h"
#include "flexattn/safetensors.h"
#include "flexattn/scores.h"
#include "flexattn/tensor.h"
