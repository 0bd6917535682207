"""The Triton kernels of the built-in ops.

Host functions import these modules on first use, because Triton is slow to import.

The kernels share some names. A matrix has `count` rows of `width` elements, and a program works on
a tile of ROWS rows and BLOCK columns. `inside` masks the part of a tile that lies within the
matrix. RESULT is the dtype of the result, which sets the precision of the arithmetic. A "resident"
kernel holds whole rows in registers, and a "looped" kernel walks along each row in blocks.
"""
