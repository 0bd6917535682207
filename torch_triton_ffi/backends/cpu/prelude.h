// The start of every translated kernel. It includes no header, so that kernels compile quickly.
//
// Integers wrap, and results that C++ leaves undefined are a GPU's: masked-off lanes compute too,
// so nothing here may trap. Selects rather than branches let the compiler vectorise.
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
using i1 = u8;  // 0 or 1
// The 16-bit floats are kept as their bits.
using f16 = u16;
using bf16 = u16;
using ptr = char*;

#define INLINE inline __attribute__((always_inline))
// For a loop that a kernel needs in several places. One copy of it compiles sooner than many.
#define SHARED static __attribute__((noinline, noclone))

template <class To, class From>
INLINE To bits(From value) {
  return __builtin_bit_cast(To, value);
}

template <class T>
INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

// ---- Integers ----

template <class T>
constexpr bool kSigned = T(-1) < 0;
template <class T>
constexpr T kHighest = ~0ull >> (64 - 8 * sizeof(T) + kSigned<T>);
template <class T>
constexpr T kLowest = ~kHighest<T>;

template <class T>
INLINE T divide(T a, T b) {
  return b == 0 ? T(-1) : kSigned<T> && b == T(-1) ? T(-a) : T(a / b);
}

template <class T>
INLINE T modulo(T a, T b) {
  return b == 0 ? a : kSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

template <class Unsigned>
INLINE Unsigned shift_left(Unsigned a, Unsigned count) {
  return count < 8 * sizeof(a) ? a << count : 0;
}

template <class T, class Unsigned>
INLINE T shift_right(T a, Unsigned count) {
  return count < 8 * sizeof(a) ? a >> count : -(kSigned<T> && a < 0);
}

INLINE u32 high_product(u32 a, u32 b) { return u64(a) * b >> 32; }
INLINE i32 high_product(i32 a, i32 b) { return i64(a) * b >> 32; }
INLINE u64 high_product(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }
INLINE i64 high_product(i64 a, i64 b) { return static_cast<__int128>(a) * b >> 64; }

template <class Unsigned>
INLINE Unsigned reverse_bits(Unsigned a) {
  Unsigned reversed = 0;
  for (u32 bit = 0; bit < 8 * sizeof(a); ++bit) reversed = reversed << 1 | (a >> bit & 1);
  return reversed;
}

// ---- Floats ----

// Rounds toward zero and saturates. NaN gives 0, or the top bit if either type has 64 bits.
template <class T, class Float>
INLINE T to_integer(Float x) {
  const bool low = x <= Float(kLowest<T>), high = x >= Float(kHighest<T>);
  const T inside = T(low | high | (x != x) ? Float(0) : x);
  const T for_nan = sizeof(T) == 8 || sizeof(Float) == 8 ? 1ull << (8 * sizeof(T) - 1) : 0;
  return x != x ? for_nan : low ? kLowest<T> : high ? kHighest<T> : inside;
}

INLINE f32 from_bf16(bf16 x) { return bits<f32>(u32(x) << 16); }

INLINE f32 from_f16(f16 x) {
  const u32 exponent = x & 0x7c00, shifted = u32(x & 0x7fff) << 13;
  const u32 subnormal = bits<u32>(f32(i32(x & 0x3ff)) * 0x1p-24f);
  const u32 rebased = shifted + (exponent == 0x7c00 ? 224u << 23 : 112u << 23);
  return bits<f32>(u32(x & 0x8000) << 16 | (exponent == 0 ? subnormal : rebased));
}

INLINE bf16 to_bf16(f32 x) {
  const u32 word = bits<u32>(x);
  return x != x ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}

INLINE f16 to_f16(f32 x) {
  const u32 word = bits<u32>(x), size = word & 0x7fffffff;
  // The last place of 0.5f is worth that of a subnormal f16, so the addition does the rounding.
  const u32 subnormal = bits<u32>(bits<f32>(size) + 0.5f) - 0x3f000000;
  const u32 normal = lesser<u32>((size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13, 0x7c00);
  return x != x ? 0x7fff : (word >> 16 & 0x8000) | (size < 113u << 23 ? subnormal : normal);
}

INLINE f32 f32_toward_zero(f64 x) {
  const f32 nearest = x;
  return bits<f32>(bits<u32>(nearest) - (__builtin_fabs(nearest) > __builtin_fabs(x)));
}

// Keeps a trace of what was cut off, so that rounding again gives what rounding once would.
INLINE f32 to_odd(f64 x) {
  const f32 cut = f32_toward_zero(x);
  return bits<f32>(bits<u32>(cut) | (cut != x));
}

INLINE bf16 to_bf16(f64 x) { return to_bf16(to_odd(x)); }
INLINE f16 to_f16(f64 x) { return to_f16(to_odd(x)); }

INLINE bf16 bf16_toward_zero(f64 x) {
  return x != x ? 0x7fff : bits<u32>(f32_toward_zero(x)) >> 16;
}

INLINE f16 f16_toward_zero(f64 x) {
  const f16 nearest = to_f16(x);
  return nearest - (__builtin_fabs(from_f16(nearest)) > __builtin_fabs(x));
}

INLINE i32 word_of(f32 x) { return bits<i32>(x); }
INLINE i64 word_of(f64 x) { return bits<i64>(x); }

// These prefer a number to NaN, and take -0 to be less than +0.
template <class Float>
INLINE Float max_number(Float a, Float b) {
  const Float larger = (a > b) | (b != b) ? a : b;
  return a == b ? bits<Float>(word_of(a) & word_of(b)) : larger;
}

template <class Float>
INLINE Float min_number(Float a, Float b) {
  return -max_number(-a, -b);
}

template <class Float>
INLINE Float max_or_nan(Float a, Float b) {
  return (a != a) | (b != b) ? a + b : max_number(a, b);
}

template <class Float>
INLINE Float min_or_nan(Float a, Float b) {
  return -max_or_nan(-a, -b);
}

// sin(pi * x), which is exactly zero at the integers.
inline f64 sin_pi(f64 x) {
  const f64 whole = __builtin_round(x), sine = __builtin_sin(3.141592653589793 * (x - whole));
  return __builtin_fmod(whole, 2) == 0 ? sine : -sine;
}

// Newton's method from Winitzki's estimate. Near 1, only erfc has the digits.
inline f64 inverse_erf(f64 x) {
  const f64 size = __builtin_fabs(x);
  if (size == 1) return x * __builtin_inf();
  const f64 log = __builtin_log1p(-size * size), half = 4.3307 + log / 2;
  f64 y = __builtin_sqrt(greater(__builtin_sqrt(half * half - log / 0.147) - half, 0.0));
  for (int step = 0; step < 6; ++step) {
    const f64 error = size < 0.5 ? __builtin_erf(y) - size : 1 - size - __builtin_erfc(y);
    y -= error * 0.886226925452758 * __builtin_exp(y * y);
  }
  return size < 1 ? __builtin_copysign(y, x) : __builtin_nan("");
}

// ---- Rows ----

// Hides a loop's count from the compiler, which unrolls a short loop despite any pragma.
INLINE i64 opaque(i64 count) {
  asm("" : "+r"(count));
  return count;
}

// Copies the last of a row's first `computed` lanes to the others.
template <class T>
SHARED void repeat_last(T* row, i64 computed, i64 lanes) {
  const T last = row[computed - 1];
  for (i64 lane = computed; lane < lanes; ++lane) row[lane] = last;
}

// Combines `kCount` elements that are `kStride` apart, as a binary tree.
template <class T, T combine(T, T), i64 kCount, i64 kStride>
INLINE T tree(const T* first) {
  if constexpr (kCount == 1) {
    return *first;
  } else {
    return combine(tree<T, combine, kCount / 2, 2 * kStride>(first),
                   tree<T, combine, kCount / 2, 2 * kStride>(first + kStride));
  }
}

// Folds a row of `kSize` elements onto itself until `kLeft` remain, and writes those to `result`.
// Each pass keeps a whole vector of 16 for as long as it can.
template <class T, T combine(T, T), i64 kSize, i64 kLeft>
INLINE void fold(T* row, T* result) {
  constexpr i64 kWanted = kSize > 128 ? kSize / 8 : kSize > 16 ? 16 : kSize / 4;
  constexpr i64 kNext = kWanted > kLeft ? kWanted : kLeft;
  T* const folded = kNext == kLeft ? result : row;
#pragma GCC ivdep
#pragma GCC unroll 1
  for (i64 i = 0; i < kNext; ++i) folded[i] = tree<T, combine, kSize / kNext, kNext>(row + i);
  if constexpr (kNext > kLeft) fold<T, combine, kNext, kLeft>(row, result);
}

template <class T, T combine(T, T), i64 kSize, i64 kLeft>
SHARED void fold_rows(T* rows, i64 count, T* results) {
  for (i64 i = 0; i < count; ++i) {
    fold<T, combine, kSize, kLeft>(rows + i * kSize, results + i * kLeft);
  }
}

// ---- Memory ----

// Each returns what was there before.
template <class T>
INLINE T load_atomically(ptr address) {
  T value;
  __atomic_load(reinterpret_cast<T*>(address), &value, __ATOMIC_SEQ_CST);
  return value;
}

template <class T>
INLINE T compare_and_swap(ptr address, T expected, T desired) {
  __atomic_compare_exchange(reinterpret_cast<T*>(address), &expected, &desired, false,
                            __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
  return expected;
}

template <class T, class Update>
INLINE T update_atomically(ptr address, Update update) {
  T* const place = reinterpret_cast<T*>(address);
  T old = load_atomically<T>(address), updated;
  do {
    updated = update(old);
  } while (
      !__atomic_compare_exchange(place, &old, &updated, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
  return old;
}

// Whether `first + step * lane` fits T in each of `lanes` lanes.
template <class T>
INLINE bool never_wraps(T first, i64 step, i64 lanes) {
  T last;
  return !__builtin_add_overflow(first, step * (lanes - 1), &last);
}

// How many of `lanes` lanes have `first + step * lane < limit`, for a positive step.
INLINE i64 lanes_below(__int128 first, __int128 limit, i64 step, i64 lanes) {
  const i64 room = lesser<__int128>(greater<__int128>(limit - first, 0), step * lanes);
  return (room + step - 1) / step;
}

// Whether a loop may store to each lane of one run before it has loaded all lanes of another.
INLINE bool may_interleave(ptr stored, i64 stored_size, ptr loaded, i64 loaded_size, i64 lanes) {
  const u64 to = bits<u64>(stored), from = bits<u64>(loaded);
  return (to == from && stored_size == loaded_size) || to + stored_size * lanes <= from ||
         from + loaded_size * lanes <= to;
}
