// The two matrix products of a pointwise convolution. Planes are padded to whole vectors.
#pragma once
#include "planes.h"

struct Matrix {
  const Real* data;
  Index rows, columns, row_step, column_step;

  Matrix transposed() const { return {data, columns, rows, column_step, row_step}; }
  Matrix some_columns(Index first, Index count) const {
    return {data + first * column_step, rows, count, row_step, column_step};
  }
};

constexpr int TILE_ROWS = 4, TILE_VECTORS = REGISTERS / 8;  // a tile's sums take half of the registers

// `multiply` for one strip of pixels. Each step prefetches `ahead`, and moves it on by `pace` bytes.
template <int VECTORS>
INLINE inline void multiply_strip(Image out, Matrix matrix, Image in, bool adding, const char*& ahead, Index pace) {
  for (Index first = 0; first < matrix.rows; first += TILE_ROWS) {
    const Real* weights[TILE_ROWS];
    Real* planes[TILE_ROWS];
    Vector<> sums[TILE_ROWS][VECTORS];
    UNROLL for (int r = 0; r < TILE_ROWS; ++r) {
      const Index row = std::min(first + r, matrix.rows - 1);  // a short tile repeats its last row
      weights[r] = matrix.data + row * matrix.row_step, planes[r] = out[row];
      UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] = adding ? load(planes[r] + v * LANES) : Vector<>{};
    }
    Index k = 0;
    do {
      prefetch(ahead), ahead += pace;
      Vector<> values[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; ++v) values[v] = in_register(load(in[k] + v * LANES));
      UNROLL for (int r = 0; r < TILE_ROWS; ++r)
        UNROLL for (int v = 0; v < VECTORS; ++v) sums[r][v] += weights[r][k * matrix.column_step] * values[v];
    } while (++k < matrix.columns);
    UNROLL for (int r = 0; r < TILE_ROWS; ++r)
      UNROLL for (int v = 0; v < VECTORS; ++v) store(planes[r] + v * LANES, sums[r][v]);
  }
}

// out[r] = Σ_k matrix[r, k] · in[k], or that added to out[r].
NOINLINE inline void multiply(Image out, Matrix matrix, Image in, Index pixels, Upcoming upcoming = {},
                              bool adding = false) {
  const Index steps = divide_up(pixels, TILE_VECTORS * LANES) * divide_up(matrix.rows, TILE_ROWS) * matrix.columns;
  const Index pace = std::min<Index>(divide_up(upcoming.size * sizeof(Real), steps), LINE_BYTES);
  const char* ahead = reinterpret_cast<const char*>(upcoming.size ? upcoming.data : in.data);
  Index done = 0;
  auto strips_of = [&](auto vectors) INLINE {
    for (; pixels - done > (vectors - 1) * LANES; done += vectors * LANES)
      multiply_strip<vectors>({out.data + done, out.pitch}, matrix, {in.data + done, in.pitch}, adding, ahead, pace);
  };
  strips_of(Constant<TILE_VECTORS>{});
  strips_of(Constant<TILE_VECTORS / 2>{});
  strips_of(Constant<1>{});
}

// out[r·row_step + k] += the dot product of a[r] and b[k].
NOINLINE inline void add_dot_products(Real* out, Index row_step, Image a, Index rows, Image b, Index columns,
                                      Index pixels) {
  constexpr int ROWS = TILE_VECTORS, COLUMNS = 4, COUNT = ROWS * COLUMNS, AT_ONCE = std::min(COUNT, LANES);
  using Row = Vector<COLUMNS>;
  for (Index left = 0; left < columns; left += COLUMNS)
    for (Index top = 0; top < rows; top += ROWS) {
      const Real *row[ROWS], *column[COLUMNS];
      UNROLL for (int r = 0; r < ROWS; ++r) row[r] = a[std::min(top + r, rows - 1)];
      UNROLL for (int k = 0; k < COLUMNS; ++k) column[k] = b[std::min(left + k, columns - 1)];
      Vector<> sums[COUNT] = {};
      Index i = 0;
      do {
        Vector<> values[ROWS];
        UNROLL for (int r = 0; r < ROWS; ++r) values[r] = in_register(load(row[r] + i));
        UNROLL for (int k = 0; k < COLUMNS; ++k) {
          const Vector<> value = in_register(load(column[k] + i));
          UNROLL for (int r = 0; r < ROWS; ++r) sums[r * COLUMNS + k] += values[r] * value;
        }
      } while ((i += LANES) < pixels);
      Real tile[COUNT];
      UNROLL for (int k = 0; k < COUNT; k += AT_ONCE) store(tile + k, totals<AT_ONCE>(sums + k));
      UNROLL for (int r = 0; r < ROWS; ++r) {
        if (top + r >= rows) break;
        Real* const to = out + (top + r) * row_step + left;
        if (left + COLUMNS <= columns) {
          Row before, dots;
          std::memcpy(&before, to, sizeof before), std::memcpy(&dots, tile + r * COLUMNS, sizeof dots);
          before += dots;
          std::memcpy(to, &before, sizeof before);
        } else {
          for (Index k = 0; left + k < columns; ++k) to[k] += tile[r * COLUMNS + k];
        }
      }
    }
}
