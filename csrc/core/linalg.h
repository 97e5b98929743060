// Factorises small matrices in place, with LAPACK's choices of pivots and signs. The CPU and CUDA
// share this.
//
// A *team* works on one matrix: a thread with its vectors, or a block. Every member reads the
// pivots for itself, and only the work on whole rows is shared out. `Team` has these functions:
//
//   for_each_cell<kColumns>(rows, columns, body)  calls body(row, column) for the member's share
//   sync()                                        makes what each has stored visible to the others
//   is_leader()                                   is true for one member
//   load(address), store(address, leaf)           move the leaf that starts at a cell
//   spread(scalar), indices(column)               make a leaf of one value, or of its columns
//
// A leaf may reach beyond the columns that were asked for, so rows must be padded to whole vectors.
#pragma once

#include "core/values.h"

#if defined(__CUDACC__)
#define JAXSCAN_LINALG __device__ __forceinline__
#define JAXSCAN_FACTORISATION __device__ __noinline__
#else
#define JAXSCAN_LINALG JAXSCAN_INLINE
#define JAXSCAN_FACTORISATION JAXSCAN_OUTLINE
#endif

namespace jaxscan {

struct Range {
  int begin;
  int end;
};

namespace linalg {

JAXSCAN_LINALG auto negated(auto x) {
  return map_leaves([](auto part) { return -part; }, x);
}

template <class N>
JAXSCAN_LINALG N conjugate(N x) {
  if constexpr (kIsComplex<N>) x.im = -x.im;
  return x;
}

template <class N>
JAXSCAN_LINALG RealOf<N> real_part(N x) {
  if constexpr (kIsComplex<N>) {
    return x.re;
  } else {
    return x;
  }
}

template <class N>
JAXSCAN_LINALG N from_real(RealOf<N> x) {
  if constexpr (kIsComplex<N>) {
    return {x, 0};
  } else {
    return x;
  }
}

// Returns |re| + |im|, by which LAPACK chooses a pivot.
template <class N>
JAXSCAN_LINALG RealOf<N> size_of(N x) {
  if constexpr (kIsComplex<N>) {
    return size_of(x.re) + size_of(x.im);
  } else {
    return max_leaf(x, -x);
  }
}

JAXSCAN_LINALG auto over(auto x, auto real) {
  return map_leaves([&](auto part) { return part / real; }, x);
}

template <class N>
JAXSCAN_LINALG RealOf<N> squared_magnitude(N x) {
  return real_part(x * conjugate(x));
}

// A complex number is scaled first, so that its square neither overflows nor underflows.
template <class N>
JAXSCAN_LINALG N reciprocal(N x) {
  if constexpr (kIsComplex<N>) {
    const N scaled = over(x, size_of(x));
    return over(over(conjugate(scaled), squared_magnitude(scaled)), size_of(x));
  } else {
    return 1 / x;
  }
}

// Returns `total` after `total = add(row, total)` for each row. Four totals take turns, so that an
// addition need not wait for the one before it.
template <class Total>
JAXSCAN_LINALG Total sum_over(Range rows, Total total, Total zero, auto add) {
  int row = rows.begin;
  if (rows.end - row >= 8) {
    Total others[3] = {zero, zero, zero};
    for (; row + 4 <= rows.end; row += 4) {
      total = add(row, total);
      repeat<3>([&](int i) { others[i] = add(row + 1 + i, others[i]); });
    }
    total = (total + others[0]) + (others[1] + others[2]);
  }
  for (; row < rows.end; ++row) total = add(row, total);
  return total;
}

}  // namespace linalg

// `Words` is a pointer, or a `Complex` of two. Only `at` works if the columns are not adjacent.
template <class Team, int kRows_, int kColumns_, int kRowStride, int kColumnStride, class Words>
struct Matrix {
  static constexpr int kRows = kRows_, kColumns = kColumns_;
  Words words;

  JAXSCAN_LINALG auto at(int row, int column) const {
    const int offset = row * kRowStride + column * kColumnStride;
    return map_leaves([&](auto* part) { return part[offset]; }, words);
  }

  JAXSCAN_LINALG void set(int row, int column, auto value) const {
    const int offset = row * kRowStride + column * kColumnStride;
    map_leaves([&](auto* part, auto x) { return part[offset] = x; }, words, value);
  }

  static JAXSCAN_LINALG auto spread(auto value) {
    return map_leaves([](auto part) { return Team::spread(part); }, value);
  }

  JAXSCAN_LINALG auto load(int row, int column) const {
    return map_leaves([&](auto* part) { return Team::load(part + row * kRowStride + column); },
                      words);
  }

  JAXSCAN_LINALG void store(int row, int column, auto value) const {
    const auto store_part = [&](auto* part, auto x) {
      Team::store(part + row * kRowStride + column, x);
      return 0;
    };
    map_leaves(store_part, words, value);
  }

  // Stores only the lanes of a leaf that are in some columns.
  JAXSCAN_LINALG void store(int row, int column, Range columns, auto value) const {
    const auto index = Team::indices(column);
    if (columns.end < kColumns) value = select(index < columns.end, value, load(row, column));
    if (columns.begin > 0) value = select(index < columns.begin, load(row, column), value);
    store(row, column, value);
  }

  JAXSCAN_LINALG void for_each_cell(Range rows, Range columns, auto body) const {
    Team::template for_each_cell<kColumns>(rows, columns, body);
    Team::sync();
  }

  // Gives each cell of a block the value `function(row, column)`.
  JAXSCAN_LINALG void assign(Range rows, Range columns, auto function) const {
    for_each_cell(rows, columns,
                  [&](int row, int column) { store(row, column, columns, function(row, column)); });
  }

  // Subtracts `factor(row)` times the row `from`, in each row below that.
  JAXSCAN_LINALG void eliminate(int from, Range columns, auto factor) const {
    assign({from + 1, kRows}, columns, [&](int row, int column) {
      return mul_add(spread(linalg::negated(factor(row))), load(from, column), load(row, column));
    });
  }

  JAXSCAN_LINALG void scale(Range rows, Range columns, auto factor) const {
    assign(rows, columns, [&](int row, int column) { return load(row, column) * spread(factor); });
  }
};

template <class Team, int kRows, int kColumns, int kRowStride, int kColumnStride>
JAXSCAN_LINALG auto matrix_of(auto words) {
  return Matrix<Team, kRows, kColumns, kRowStride, kColumnStride, decltype(words)>{words};
}

// Replaces `a` by L and U, with partial pivoting. A column with no pivot is left as it is.
template <class Team, class A>
JAXSCAN_FACTORISATION void lu(A a, auto pivots, auto permutation) {
  using namespace linalg;
  for (int row = 0; Team::is_leader() && row < A::kRows; ++row) permutation.set(0, row, row);
  for (int k = 0; k < min_of(A::kRows, A::kColumns); ++k) {
    int pivot = k;
    auto largest = size_of(a.at(k, k));
    for (int row = k + 1; row < A::kRows; ++row) {
      if (const auto size = size_of(a.at(row, k)); largest < size) pivot = row, largest = size;
    }
    const auto head = a.at(pivot, k);
    Team::sync();
    if (Team::is_leader()) pivots.set(0, k, pivot);
    if (pivot != k) {
      if (Team::is_leader()) {
        const i32 displaced = permutation.at(0, k);
        permutation.set(0, k, permutation.at(0, pivot));
        permutation.set(0, pivot, displaced);
      }
      a.for_each_cell({k, k + 1}, {0, A::kColumns}, [&](int, int column) {
        const auto displaced = a.load(k, column);
        a.store(k, column, a.load(pivot, column));
        a.store(pivot, column, displaced);
      });
    }
    if (largest != 0) a.scale({k + 1, A::kRows}, {k, k + 1}, reciprocal(head));
    a.eliminate(k, {k + 1, A::kColumns}, [&](int row) { return a.at(row, k); });
  }
}

// Replaces `x` by the solution of `a` y = `x`, of which only the lower triangle is read.
template <class Team, bool kHasUnitDiagonal, class X>
JAXSCAN_FACTORISATION void triangular_solve(X x, auto a) {
  for (int k = 0; k < X::kRows; ++k) {
    if (!kHasUnitDiagonal) x.scale({k, k + 1}, {0, X::kColumns}, linalg::reciprocal(a.at(k, k)));
    x.eliminate(k, {0, X::kColumns}, [&](int row) { return a.at(row, k); });
  }
}

// Replaces `a` by the upper triangular U for which it is U' U. Only its upper triangle is read.
// That of the result is all NaN unless the matrix is positive definite.
template <class Team, class A>
JAXSCAN_FACTORISATION void cholesky(A a) {
  using namespace linalg;
  using Number = decltype(a.at(0, 0));
  constexpr int kOrder = A::kRows;
  bool is_definite = true;
  for (int k = 0; k < kOrder; ++k) {
    const auto square = real_part(a.at(k, k)), root = square_root(square);
    is_definite &= square > 0;
    Team::sync();
    a.assign({k, k + 1}, {0, kOrder}, [&](int, int column) {
      const auto index = Team::indices(column);
      const auto rest =
          select(index < k, a.spread(Number{}), over(a.load(k, column), a.spread(root)));
      return select(index == k, a.spread(from_real<Number>(root)), rest);
    });
    a.eliminate(k, {k + 1, kOrder}, [&](int row) { return conjugate(a.at(k, row)); });
  }
  if (is_definite) return;
  const auto failed =
      map_leaves([](auto zero) { return zero * infinity<decltype(zero)>(); }, Number{});
  a.assign({0, kOrder}, {0, kOrder}, [&](int row, int column) {
    return select(Team::indices(column) < row, a.spread(Number{}), a.spread(failed));
  });
}

// Multiplies some columns of `target` by I - tau v v'. The vector v is 1 in row k, and below that
// is column k of `a`.
template <class A>
JAXSCAN_LINALG void reflect(A a, int k, auto tau, auto target, Range columns) {
  using namespace linalg;
  target.for_each_cell({k, k + 1}, columns, [&](int, int column) {
    const auto zero = a.spread(decltype(tau){});
    auto along = sum_over({k + 1, A::kRows}, target.load(k, column), zero, [&](int row, auto sum) {
      return mul_add(a.spread(conjugate(a.at(row, k))), target.load(row, column), sum);
    });
    along = along * a.spread(negated(tau));
    target.store(k, column, columns, target.load(k, column) + along);
    for (int row = k + 1; row < A::kRows; ++row) {
      const auto reflected = mul_add(a.spread(a.at(row, k)), along, target.load(row, column));
      target.store(row, column, columns, reflected);
    }
  });
}

// Replaces `a` by R, with the vectors of Householder's reflections below it.
template <class Team, class A>
JAXSCAN_FACTORISATION void qr(A a, auto taus) {
  using namespace linalg;
  using Number = decltype(a.at(0, 0));
  using Real = RealOf<Number>;
  constexpr Real kTiny = 1e-18f, kLeastNormal = sizeof(Real) == 4 ? 0x1p-126 : 0x1p-1022;
  for (int k = 0; k < min_of(A::kRows, A::kColumns); ++k) {
    const Number head = a.at(k, k);
    const Number imaginary = head + from_real<Number>(-real_part(head));
    const auto sum_below = [&](auto measure) {
      return sum_over<Real>({k + 1, A::kRows}, measure(imaginary), 0,
                            [&](int row, Real sum) { return sum + measure(a.at(row, k)); });
    };
    const Real lead = real_part(head),
               rest = sum_below([](Number x) { return squared_magnitude(x); });
    Real norm = square_root(mul_add(lead, lead, rest));
    if (!(rest > kTiny && norm < 1 / kTiny)) {  // Squares may have underflowed or overflowed.
      const Real size = sum_below([](Number x) { return size_of(x); });
      if (size < kLeastNormal) {  // There is nothing to reflect, and the diagonal keeps its sign.
        if (Team::is_leader()) taus.set(0, k, Number{});
        continue;
      }
      const Real scale = max_leaf(size, size_of(lead));
      const auto scaled_square = [&](Number x) { return squared_magnitude(over(x, scale)); };
      norm = scale * square_root(sum_below(scaled_square) + scaled_square(from_real<Number>(lead)));
    }
    const bool is_negative = reinterpret<SignedOfSize<sizeof(Real)>>(lead) < 0;
    const Real diagonal = is_negative ? norm : -norm;
    const Number gap = head + from_real<Number>(-diagonal), tau = over(gap, -diagonal);
    Team::sync();
    if (Team::is_leader()) taus.set(0, k, tau);
    a.assign({k, k + 1}, {k, k + 1},
             [&](int, int) { return a.spread(from_real<Number>(diagonal)); });
    a.scale({k + 1, A::kRows}, {k, k + 1}, reciprocal(gap));
    if (k + 1 < A::kColumns) reflect(a, k, conjugate(tau), a, {k + 1, A::kColumns});
  }
  Team::sync();
}

// Fills `q` with the first columns of the product of the reflections that `qr` has left.
template <class Team, class Q, class A>
JAXSCAN_FACTORISATION void orthogonal_factor(Q q, A a, auto taus) {
  using Number = decltype(a.at(0, 0));
  q.assign({0, Q::kRows}, {0, Q::kColumns}, [&](int row, int column) {
    const auto one = q.spread(linalg::from_real<Number>(1));
    return select(Team::indices(column) == row, one, q.spread(Number{}));
  });
  for (int k = min_of(A::kRows, A::kColumns) - 1; k >= 0; --k) {
    reflect(a, k, taus.at(0, k), q, {k, Q::kColumns});
  }
}

}  // namespace jaxscan
