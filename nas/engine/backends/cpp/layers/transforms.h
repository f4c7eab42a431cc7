// The matrices of Winograd's minimal filtering (Lavin and Gray, 2016). A convolution is a product of polynomials, which
// is taken point by point, at five nodes and at infinity.
#pragma once
#include "../vectors.h"

constexpr int SIDE = 6, POINTS = SIDE * SIDE;
constexpr double NODES[SIDE - 1] = {0, 0.625, -0.625, 1.5, -1.5};  // these round less than whole numbers do

template <int HEIGHT, int WIDTH> struct Matrix {
  static constexpr int height = HEIGHT, width = WIDTH;
  double at[HEIGHT][WIDTH] = {};

  constexpr Matrix<WIDTH, HEIGHT> transposed() const {
    Matrix<WIDTH, HEIGHT> result;
    for (int k = 0; k < HEIGHT * WIDTH; ++k) result.at[k % WIDTH][k / WIDTH] = at[k / WIDTH][k % WIDTH];
    return result;
  }
};

// Each row has the coefficients of the polynomial that is zero at the other nodes.
constexpr Matrix<SIDE, SIDE> vanishing() {
  Matrix<SIDE, SIDE> result;
  for (int row = 0; row < SIDE; ++row) {
    double* own = result.at[row];
    own[0] = 1;
    for (int node = 0; node < SIDE - 1; ++node)
      for (int power = SIDE - 1; power >= 0 && node != row; --power)
        own[power] = (power ? own[power - 1] : 0) - NODES[node] * own[power];
  }
  return result;
}

// Each row has a node's powers. `is_scaled` divides them by that polynomial's value there.
template <int TERMS> constexpr Matrix<SIDE, TERMS> powers(bool is_scaled) {
  Matrix<SIDE, TERMS> result;
  for (int row = 0; row < SIDE - 1; ++row) {
    double value = 1;
    for (int node = 0; node < SIDE - 1; ++node)
      if (is_scaled && node != row) value /= NODES[row] - NODES[node];
    for (int power = 0; power < TERMS; ++power, value *= NODES[row]) result.at[row][power] = value;
  }
  result.at[SIDE - 1][TERMS - 1] = 1;
  return result;
}

template <const auto& MATRIX> INLINE inline Vector<> row_times(int row, const Vector<>* values) {
  Vector<> sum = -Vector<>{};  // the compiler may drop an addition of −0, but not one of 0
  UNROLL for (int k = 0; k < MATRIX.width; ++k)
    if (MATRIX.at[row][k] != 0) sum += Real(MATRIX.at[row][k]) * values[k];
  return sum;
}

// Applies the matrix to both axes of a square, whose vectors come from `read(i, j)` and go to `write(i, j, value)`.
template <const auto& MATRIX, class Read, class Write> INLINE inline void transform(Read read, Write write) {
  constexpr int FROM = MATRIX.width, TO = MATRIX.height;
  Vector<> halfway[TO][FROM];
  UNROLL for (int j = 0; j < FROM; ++j) {
    Vector<> column[FROM];
    UNROLL for (int i = 0; i < FROM; ++i) column[i] = read(i, j);
    UNROLL for (int i = 0; i < TO; ++i) halfway[i][j] = row_times<MATRIX>(i, column);
  }
  UNROLL for (int i = 0; i < TO; ++i)
    UNROLL for (int j = 0; j < TO; ++j) write(i, j, row_times<MATRIX>(j, halfway[i]));
}
