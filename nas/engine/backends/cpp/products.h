// The two matrix products of a pointwise convolution. Planes are padded to whole vectors.
#pragma once
#include "upcoming.h"

struct Matrix {
  const Real* data;
  Index rows, columns, row_step;

  const Real* operator[](Index row) const { return data + row * row_step; }
  Matrix some_rows(Index first, Index count) const { return {(*this)[first], count, columns, row_step}; }
  Matrix some_columns(Index first, Index count) const { return {data + first, rows, count, row_step}; }
};

// A copy, since a product that walked down a wide matrix's columns would miss the cache at every step.
class Transposed : Buffer, public Matrix {
 public:
  Transposed(Matrix matrix, bool wanted)
      : Buffer(wanted ? matrix.rows * matrix.columns : 0),
        Matrix{Buffer::data, matrix.columns, matrix.rows, matrix.rows} {
    for (Index r = 0; wanted && r < rows; ++r)
      for (Index k = 0; k < columns; ++k) Buffer::data[r * columns + k] = matrix[k][r];
  }
};

// A tall tile's sums take three quarters of the registers.
constexpr int TALL_TILE = 6, SHORT_TILE = 4, TILE_WIDTH = REGISTERS / 8;

// Calls `body(top, height)` for tiles that cover the rows, with `height` as a constant. The last may overhang.
template <class Body> INLINE inline void for_row_tiles(Index rows, Body body) {
  Index top = 0;
  for (; rows - top > SHORT_TILE && rows - top != 2 * SHORT_TILE; top += TALL_TILE) body(top, Constant<TALL_TILE>{});
  for (; top < rows; top += SHORT_TILE) body(top, Constant<SHORT_TILE>{});
}

template <int ROWS, int VECTORS>
INLINE inline void multiply_tile(Real* const* out, const Real* const* weights, Index columns, const Real* in,
                                 Stride pitch, Index pixel, bool adding, Upcoming& upcoming) {
  Vector<> sums[ROWS][VECTORS] = {};
  if (adding)
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = load(out[r] + pixel + v * LANES);
  const Real* from = in + pixel;
  Index k = 0;
  auto add_column = [&](int later, const Real* plane) INLINE {
    Vector<> values[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; ++v) values[v] = in_register(load(plane + v * LANES));
    UNROLL for (int r = 0; r < ROWS; ++r)
      UNROLL for (int v = 0; v < VECTORS; ++v) add_product(sums[r][v], broadcast(weights[r][k + later]), values[v]);
  };
  auto add_columns = [&](auto count) INLINE {
    for (; k + count <= columns; k += count) {
      upcoming.keep_up(count * ROWS * VECTORS * LANES);
      from = pitch.walk<count>(from, add_column);
    }
  };
  add_columns(Constant<4>{}), add_columns(Constant<1>{});
  UNROLL for (int r = 0; r < ROWS; ++r)
    UNROLL for (int v = 0; v < VECTORS; ++v) store(out[r] + pixel + v * LANES, sums[r][v]);
}

// `multiply` for one tile's rows, from pixel `begin` to `end`.
template <int ROWS>
NOINLINE void multiply_rows(Image out, const Matrix& matrix, Index top, Image in, Index begin, Index end, bool adding,
                            Upcoming& upcoming) {
  const Real* weights[ROWS];
  Real* planes[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const Index row = std::min(top + r, matrix.rows - 1);  // an overhanging tile repeats the last row
    weights[r] = matrix[row], planes[r] = out[row];
  }
  const Index columns = matrix.columns;
  const Stride pitch(in.pitch);
  auto tiles_of = [&](auto vectors) INLINE {
    for (; end - begin > (vectors - 1) * LANES; begin += vectors * LANES)
      multiply_tile<ROWS, vectors>(planes, weights, columns, in.data, pitch, begin, adding, upcoming);
  };
  tiles_of(Constant<TILE_WIDTH>{});
  if constexpr (TILE_WIDTH > 2) tiles_of(Constant<2>{});
  tiles_of(Constant<1>{});
}

// out[r] = Σ_k matrix[r, k] · in[k], or that added to out[r].
inline void multiply(Image out, Matrix matrix, Image in, Index pixels, Upcoming& upcoming, bool adding = false) {
  constexpr Index STRIP_SIZE = (12 << 10) / sizeof(Real);  // of `in`, which stays in the first-level cache
  const Index strip = round_up(divide_up(STRIP_SIZE, matrix.columns), TILE_WIDTH * LANES);
  for (Index begin = 0; begin < pixels; begin += strip)
    for_row_tiles(matrix.rows, [&](Index top, auto rows) {
      multiply_rows<rows>(out, matrix, top, in, begin, std::min(begin + strip, pixels), adding, upcoming);
    });
}

// `add_dot_products` for one tile's rows, of which the first `rows` exist.
template <int ROWS>
NOINLINE void add_rows_dot_products(Image out, Image a, Index rows, Image b, Index columns, Index pixels,
                                    Upcoming& upcoming) {
  constexpr int COUNT = ROWS * TILE_WIDTH;
  using Row = Vector<TILE_WIDTH>;
  const Real* row[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) row[r] = a[std::min<Index>(r, rows - 1)];
  for (Index left = 0; left < columns; left += TILE_WIDTH) {
    const Real* column[TILE_WIDTH];
    UNROLL for (int k = 0; k < TILE_WIDTH; ++k) column[k] = b[std::min(left + k, columns - 1)];
    Vector<> sums[COUNT];
    UNROLL for (int k = 0; k < COUNT; ++k) sums[k] = Vector<>{};  // `= {}` would have GCC keep them in memory
    Index i = 0;
    do {
      if (i % (4 * LANES) == 0) upcoming.keep_up(COUNT * 4 * LANES);
      Vector<> values[TILE_WIDTH];
      UNROLL for (int k = 0; k < TILE_WIDTH; ++k) values[k] = in_register(load(column[k] + i));
      UNROLL for (int r = 0; r < ROWS; ++r) {
        const Vector<> value = in_register(load(row[r] + i));
        UNROLL for (int k = 0; k < TILE_WIDTH; ++k) sums[r * TILE_WIDTH + k] += value * values[k];
      }
    } while ((i += LANES) < pixels);
    Real dots[COUNT + LANES];
    store_totals<COUNT>(dots, sums);
    if (rows >= ROWS && left + TILE_WIDTH <= columns)
      UNROLL for (int r = 0; r < ROWS; ++r)
        store(out[r] + left, Row(load<TILE_WIDTH>(out[r] + left) + load<TILE_WIDTH>(dots + r * TILE_WIDTH)));
    else
      for (Index r = 0; r < std::min<Index>(rows, ROWS); ++r)
        for (Index k = 0; k < TILE_WIDTH && left + k < columns; ++k) out[r][left + k] += dots[r * TILE_WIDTH + k];
  }
}

// out[r][k] += the dot product of a[r] and b[k].
inline void add_dot_products(Image out, Image a, Index rows, Image b, Index columns, Index pixels, Upcoming& upcoming) {
  constexpr Index STRIP = (2 << 10) / sizeof(Real);  // of a tile's rows, which stay in the first-level cache
  for (Index begin = 0; begin < pixels; begin += STRIP)
    for_row_tiles(rows, [&](Index top, auto height) {
      add_rows_dot_products<height>(out.from(top), {a[top] + begin, a.pitch}, rows - top, {b.data + begin, b.pitch},
                                    columns, std::min(STRIP, pixels - begin), upcoming);
    });
}
