// With the macro defined, this row of the table of operations must not compile.

#include "expr/operations.h"

namespace flexattn::expr {

[[maybe_unused]] constexpr Operation kRow = {
    .form = {Op::floor, detail::Fn::floor, "floor", 1, typing::on_floats},
#ifndef MISUSE_NO_DERIVATIVE
    .derivative = flat,
#endif
};

}  // namespace flexattn::expr
