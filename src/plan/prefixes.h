#pragma once

#include "plan/problem.h"

namespace flexattn::plan {

// Groups the requests with few queries by the leading pages that they have in common. A request is
// in at most one group, so of nested prefixes only one level is shared.
void find_shared_prefixes(Problem& problem);

}  // namespace flexattn::plan
