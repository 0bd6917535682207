"""C++ expressions for CUDA's libdevice functions, in the notation of elementwise.py."""

# The functions of elementary.h, which can be vectorised for float.
ELEMENTARY = {name: f"{name}_of({{0}})" for name in ("erf", "exp", "exp2", "log", "log2", "tanh")}
# Functions that libm has under the same name, grouped by their operands.
_IN_LIBM = {
    "{0}": "acos acosh asin asinh atan atanh cbrt ceil cos cosh erfc exp10 expm1 fabs floor ilogb "
    "j0 j1 lgamma log10 log1p logb nearbyint rint round sin sinh sqrt tan tgamma trunc y0 y1",
    "{0}, {1}": "atan2 copysign fdim fmod hypot jn ldexp nextafter pow remainder scalbn yn",
    "{0}, {1}, {2}": "fma",
}
# Libdevice has each of these for double under this name, and for float with an "f" appended.
_REAL = {
    name: f"__builtin_{name}$({operands})"
    for operands, names in _IN_LIBM.items()
    for name in names.split()
} | {
    **ELEMENTARY,
    "rsqrt": "1 / __builtin_sqrt$({0})",
    "rcbrt": "1 / __builtin_cbrt$({0})",
    "rhypot": "1 / __builtin_hypot$({0}, {1})",
    "powi": "__builtin_pow({0}, {1})",
    "normcdf": "0.5 * __builtin_erfc(-0.7071067811865476 * {0})",
    "llrint": "to_integer<i64>(__builtin_rint$({0}))",
    "llround": "to_integer<i64>(__builtin_round$({0}))",
    "erfinv": "inverse_erf({0})",
    "sinpi": "sin_pi({0})",
    "cospi": "sin_pi(0.5 - __builtin_fabs(__builtin_remainder({0}, 2)))",
}
_ARITHMETIC = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "sqrt": _REAL["sqrt"],
}
_INTEGERS = {"int": "i32", "uint": "u32", "ll": "i64", "ull": "u64"}
_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}


def _table() -> dict[str, str]:
    table = _REAL | {f"{name}f": text for name, text in _REAL.items()}
    for name in ("cos", "exp", "exp10", "log", "log10", "log2", "pow", "sin", "tan", "tanh"):
        table[f"fast_{name}f"] = _REAL[name]
    for suffix in "fd":
        table |= {f"{suffix}{name}_rn": text for name, text in _ARITHMETIC.items()}
        table[f"isnan{suffix}"] = "{0} != {0}"
        table[f"isinf{suffix}"] = "__builtin_isinf({0}) != 0"
        table[f"signbit{suffix}"] = "word_of({0}) < 0"
    for real in ("float", "double"):
        for integer, type_ in _INTEGERS.items():
            table[f"{integer}2{real}_rn"] = f"({type_}){{0}}"
            for mode, function in _ROUNDINGS.items():
                table[f"{real}2{integer}_{mode}"] = f"to_integer<{type_}>({_REAL[function]})"
    for suffix, type_, width in (("", "u32", 32), ("ll", "u64", 64)):
        table[f"popc{suffix}"] = f"__builtin_popcount{suffix}({{0}})"
        table[f"ffs{suffix}"] = f"__builtin_ffs{suffix}({{0}})"
        table[f"clz{suffix}"] = f"{{0}} ? __builtin_clz{suffix}({{0}}) : {width}"
        table[f"brev{suffix}"] = f"reverse_bits<{type_}>({{0}})"
        table[f"{suffix}abs"] = "{0} < 0 ? -{0} : {0}"
    return table | {
        "fast_fdividef": _ARITHMETIC["div"],
        "frsqrt_rn": "1 / __builtin_sqrt({0})",
        "fma_rn": _REAL["fma"],
        "fmaf_rn": _REAL["fma"],
        "finitef": "__builtin_isfinite({0})",
        "isfinited": "__builtin_isfinite({0})",
        "saturatef": "min_number(max_number({0}, 0.0f), 1.0f)",
        "double2float_rn": "{0}",
        "double2float_rz": "f32_toward_zero({0})",
        "float_as_int": "word_of({0})",
        "float_as_uint": "word_of({0})",
        "double_as_longlong": "word_of({0})",
        "int_as_float": "bits<f32>({0})",
        "uint_as_float": "bits<f32>({0})",
        "longlong_as_double": "bits<f64>({0})",
        "mulhi": "high_product({0}, {1})",
        "mul64hi": "high_product({0}, {1})",
        "umulhi": "high_product((u32){0}, (u32){1})",
        "umul64hi": "high_product((u64){0}, (u64){1})",
    }


_BY_SYMBOL = {f"__nv_{name}": text for name, text in _table().items()}


def expression(symbol: str) -> str | None:
    """The template for a symbol such as "__nv_expf", or None if the function is not supported."""
    return _BY_SYMBOL.get(symbol)
