"""Plans as data.

`steps` defines a plan, `expr` its arithmetic, and `entry` the calls that it is right for.
`assemble` turns an entry into the record that C++ reads, and `loaded` does so for this process.
"""
