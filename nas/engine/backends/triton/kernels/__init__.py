"""The Triton kernels.

An activation is a matrix, with a row for each channel and a column for each pixel of the batch. Columns go line by
line and pixel by pixel, with the image innermost: so neighbouring threads can do the same to neighbouring images,
whatever a window's stride and dilation. A row starts at a multiple of 16 elements, and what lies between its end and
the next row means nothing. A row's gradient lies at the same offset of `gradients` as the row does of `values`.

A program takes one tile of rows and one part of their columns, and alone writes them. All that differs between ops
is in tables, in which -1 means "none". Sums over the batch are left in `sums`, part by part, for a later launch to
add up.
"""
