"""The compiled loops behind the rules.

A kernel takes its rows as a table of addresses, so it reads each vector in place.
`ArrayStack` is the only caller, and guarantees that every address holds enough values of the right
type. The inner loops run without branching, which lets the compiler vectorise them. A kernel
releases the interpreter's lock, and its machine code is kept on disk.
"""

MOST_SQUARE = 1e30
"""A column's squared length is cut off here, so that an overflow gives no NaN."""
