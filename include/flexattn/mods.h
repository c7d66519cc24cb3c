#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "flexattn/export.h"
#include "flexattn/expr.h"

namespace flexattn {

namespace expr {
struct Graph;
}

namespace detail {

struct Leaves {
  Expr score;
  IntExpr b;
  IntExpr h;
  IntExpr q;
  IntExpr kv;
};
FLEXATTN_API Leaves leaves();

// Mods and captures can be called too, but are not traced as functions.
template <class F, class Mod>
concept NotAHandle = !std::derived_from<std::remove_cvref_t<F>, Mod> &&
                     !std::derived_from<std::remove_cvref_t<F>, Captured>;

}  // namespace detail

/// Says whether query `q` of batch entry `b` and head `h` sees key `kv`. Immutable, cheap to copy.
class FLEXATTN_API MaskMod {
 public:
  /// No mask.
  MaskMod() = default;

  /// Calls `function(b, h, q, kv)` once, with traced integers. It returns a boolean.
  template <detail::NotAHandle<MaskMod> F>
    requires std::is_invocable_r_v<Expr, F&, IntExpr&, IntExpr&, IntExpr&, IntExpr&>
  MaskMod(F&& function) {  // NOLINT(bugprone-forwarding-reference-overload): it is constrained.
    detail::Leaves at = detail::leaves();
    compile(function(at.b, at.h, at.q, at.kv));
  }

  /// From a Python expression such as "(q >= kv) & (doc[q] == doc[kv])". Tables are found among
  /// `captures` by name. An error is one line, and gives the column.
  ///
  /// Beside the operations of Expr, text may use:
  ///
  /// - `q_idx`, `kv_idx`, `True`, `False`, `inf`, `nan` and `float('-inf')`.
  /// - `a < b < c`, `a if c else b`, `t[i][j]`, `minimum`, `maximum`, `clamp(x, min=0)`, and
  ///   `int_pow`, which always gives an integer.
  /// - A prefix `torch.` or `math.`, and functions as methods: `(q - kv).abs().float()`. That
  ///   method rounds to float32, whereas `float(x)` is `x * 1.0`.
  /// - Names for shared parts: `(d := q - kv, (d >= 0) & (d < 512))[-1]`.
  /// - Comments, continued lines, and a leading byte order mark.
  ///
  /// Operations on literals alone work in float64, as in Python. An integer literal past 64 bits
  /// wraps in sums, products and bit operations, is refused in `//`, `%` and an index, and is a
  /// float elsewhere.
  ///
  /// Three likely mistakes are refused: a comparison beside `&` without parentheses, `and` or `or`
  /// on numbers, and a bare name such as `b` that is also a capture's.
  static MaskMod parse(std::string_view text, const std::vector<Captured>& captures = {});

  /// This mask at other positions, for use inside another mod.
  Expr operator()(const Expr& b, const Expr& h, const Expr& q, const Expr& kv) const;

  /// False for the default, which shows every key.
  bool defined() const { return graph_ != nullptr; }
  /// The captures that it reads, under the distinct names that `to_string` gives them.
  std::vector<Captured> captures() const;

 private:
  friend struct detail::Access;
  void compile(const Expr& result);

  std::shared_ptr<const expr::Graph> graph_;
};

/// Changes a score before the softmax. Immutable, cheap to copy.
class FLEXATTN_API ScoreMod {
 public:
  /// Leaves scores as they are.
  ScoreMod() = default;

  /// Calls `function(score, b, h, q, kv)` once, with traced values. Its result is cast to float.
  template <detail::NotAHandle<ScoreMod> F>
    requires std::is_invocable_r_v<Expr, F&, Expr&, IntExpr&, IntExpr&, IntExpr&, IntExpr&>
  ScoreMod(F&& function) {  // NOLINT(bugprone-forwarding-reference-overload): it is constrained.
    detail::Leaves at = detail::leaves();
    compile(function(at.score, at.b, at.h, at.q, at.kv));
  }

  /// From a Python expression such as "50 * tanh(score / 50)". See MaskMod::parse.
  static ScoreMod parse(std::string_view text, const std::vector<Captured>& captures = {});

  /// This mod on another score or at other positions, for use inside another mod.
  Expr operator()(const Expr& score, const Expr& b, const Expr& h, const Expr& q,
                  const Expr& kv) const;

  /// False for the default, which leaves scores as they are.
  bool defined() const { return graph_ != nullptr; }
  /// The captures that it reads, under the distinct names that `to_string` gives them.
  std::vector<Captured> captures() const;

 private:
  friend struct detail::Access;
  void compile(const Expr& result);

  std::shared_ptr<const expr::Graph> graph_;
};

/// Text that `parse(text, mod.captures())` turns into the same mod.
FLEXATTN_API std::string to_string(const MaskMod& mod);
FLEXATTN_API std::string to_string(const ScoreMod& mod);

/// Visible in both masks, in either, or not in this one. An undefined mask shows every key.
FLEXATTN_API MaskMod operator&(const MaskMod& x, const MaskMod& y);
FLEXATTN_API MaskMod operator|(const MaskMod& x, const MaskMod& y);
FLEXATTN_API MaskMod operator~(const MaskMod& x);
inline MaskMod operator&&(const MaskMod& x, const MaskMod& y) { return x & y; }
inline MaskMod operator||(const MaskMod& x, const MaskMod& y) { return x | y; }
inline MaskMod operator!(const MaskMod& x) { return ~x; }

/// Applies `first`, then `second` to its result.
FLEXATTN_API ScoreMod compose(const ScoreMod& first, const ScoreMod& second);

}  // namespace flexattn
