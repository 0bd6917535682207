// The float32 functions that kernels use most. It follows prelude.h in every translated kernel.
//
// A call to the C library would keep its whole loop from being vectorised, so these are polynomials
// with selects for the special cases. They use no fused multiply-add, which some targets lack, and
// so give the same bits on every CPU. The coefficients are minimax fits.
//
// The largest errors over all floats, in units in the last place, are 0.99 for exp, 1.08 for exp2,
// 0.93 for log, 1.54 for log2, 1.34 for tanh and 1.29 for erf.

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
INLINE f32 polynomial(f32 x, f32 c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return c0;
  } else {
    return c0 + x * polynomial(x, rest...);
  }
}

// Adding this rounds a small float to an integer, which it leaves in the low bits of the sum.
constexpr f32 kRounder = 0x1.8p23f;
// ln 2 in two parts. The first is so short that its product with an exponent is exact.
constexpr f32 kLn2High = 0.693359375f, kLn2Low = -2.1219444e-4f;

// x * 2^n, where `rounded` is n + kRounder. With two factors, the result can be subnormal.
INLINE f32 times_power_of_2(f32 x, f32 rounded) {
  const u32 whole = bits<u32>(rounded) << 23, half = bits<u32>(rounded) >> 1 << 23, one = 127 << 23;
  return x * bits<f32>(one + half) * bits<f32>(one + whole - half);
}

// For an argument whose result is 0, exp and exp2 compute on 0 instead. Arithmetic that underflows
// is very slow on some CPUs, and a softmax gives -inf to every masked-off lane.
INLINE f32 exp_of(f32 x) {
  const bool vanishes = x < -104;
  x = vanishes ? 0 : lesser(89.0f, x);
  const f32 rounded = x * 1.442695f + kRounder, n = rounded - kRounder;
  const f32 r = x - n * kLn2High - n * kLn2Low;
  const f32 rest =
      polynomial(r, 0.49999994f, 0.16666521f, 0.041668255f, 0.008368663f, 0.0013821474f);
  const f32 result = times_power_of_2(1 + (r + r * r * rest), rounded);
  return vanishes ? 0 : result;
}

INLINE f32 exp2_of(f32 x) {
  const bool vanishes = x < -151;
  x = vanishes ? 0 : lesser(129.0f, x);
  const f32 rounded = x + kRounder, r = x - (rounded - kRounder);
  const f32 power = polynomial(r, 1, 0.6931472f, 0.24022648f, 0.0555036f, 0.009618506f,
                               0.0013390806f, 0.00015326461f);
  const f32 result = times_power_of_2(power, rounded);
  return vanishes ? 0 : result;
}

// For a positive finite x, ln x = exponent * ln 2 + fraction + rest, and `rest` is the smallest.
struct Logarithm {
  f32 exponent, fraction, rest;
};

INLINE Logarithm split_logarithm(f32 x) {
  constexpr i32 kRootOfHalf = 0x3f3504f3;
  const bool is_subnormal = x < 0x1p-126f;
  const i32 word = word_of(is_subnormal ? x * 0x1p23f : x) - kRootOfHalf;
  const f32 f = bits<f32>((word & 0x7fffff) + kRootOfHalf) - 1;
  const f32 rest = polynomial(f, -0.5f, 0.3333333f, -0.2500082f, 0.20001242f, -0.16623409f,
                              0.1420158f, -0.1315961f, 0.12762217f, -0.07636439f);
  return {f32((word >> 23) - (is_subnormal ? 23 : 0)), f, f * f * rest};
}

// `usual` if x is positive and finite, and otherwise what a logarithm to any base gives.
INLINE f32 logarithm_or_special(f32 x, f32 usual) {
  const f32 special = x == 0 ? -__builtin_inff() : x < 0 ? __builtin_nanf("") : x;
  return (x > 0) & (x < __builtin_inff()) ? usual : special;
}

INLINE f32 log_of(f32 x) {
  const auto [exponent, fraction, rest] = split_logarithm(x);
  return logarithm_or_special(x, exponent * kLn2High + (fraction + (rest + exponent * kLn2Low)));
}

// log2(e) is 1.44269504. Leaving the 1 out of the product makes its rounding error smaller.
INLINE f32 log2_of(f32 x) {
  const auto [exponent, fraction, rest] = split_logarithm(x);
  return logarithm_or_special(x, exponent + (fraction + (rest + (fraction + rest) * 0.44269504f)));
}

INLINE f32 tanh_of(f32 x) {
  const f32 size = __builtin_fabsf(x), square = x * x;
  const f32 rest =
      polynomial(square, -0.33333284f, 0.13331485f, -0.05374299f, 0.02064901f, -0.005715355f);
  const f32 near = size + size * square * rest, far = 1 - 2 / (exp_of(2 * lesser(10.0f, size)) + 1);
  return __builtin_copysignf(size < 0.625f ? near : far, x);
}

// From 1 on, the polynomial is the logarithm of 1 - erf. From 4 on, the result rounds to 1.
INLINE f32 erf_of(f32 x) {
  const f32 size = lesser(4.0f, __builtin_fabsf(x));
  const f32 rest = polynomial(size * size, 0.12837917f, -0.3761263f, 0.11283618f, -0.026855126f,
                              0.005190734f, -0.00080307614f, 7.920368e-5f);
  const f32 logarithm = polynomial(size - 1, -1.8496056f, -2.6389627f, -0.8431724f, -0.041262165f,
                                   0.00945244f, -0.0014806791f, 8.99248e-5f);
  const f32 near = size + size * rest, far = 1 - exp_of(logarithm);
  return __builtin_copysignf(size < 1 ? near : far, x);
}

INLINE f64 exp_of(f64 x) { return __builtin_exp(x); }
INLINE f64 exp2_of(f64 x) { return __builtin_exp2(x); }
INLINE f64 log_of(f64 x) { return __builtin_log(x); }
INLINE f64 log2_of(f64 x) { return __builtin_log2(x); }
INLINE f64 tanh_of(f64 x) { return __builtin_tanh(x); }
INLINE f64 erf_of(f64 x) { return __builtin_erf(x); }
