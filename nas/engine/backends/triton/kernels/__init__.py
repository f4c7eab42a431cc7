"""The Triton kernels.

An activation is a matrix, with a row for each channel and a column for each pixel of the batch. A row starts
at a multiple of 16 elements, and what lies between its end and the next row means nothing. A row's gradient
lies at the same offset of `gradients` as the row does of `values`.

A program takes one tile of rows and one span of columns, and alone writes them. All that differs between ops
is in tables, in which -1 means "none". Sums over the batch are left span by span, for a later launch to add up.
"""
