// The two 16-bit float types and their intrinsics, under CUDA's names, for where NVIDIA's headers
// are not installed. cuda_fp16.h and cuda_bf16.h each expand TG_HALF once.
//
// Arithmetic is done in float and rounded once, which is exact rounding: float has more than twice
// the precision of either type. Only the fused multiply-add needs an instruction of its own.
#pragma once

#define TG_INLINE __device__ __forceinline__

// T: the type. P: a pair of it. H: how intrinsics spell it. X: how PTX does.
#define TG_INTEGER(T, H, NAME, TYPE, R)                                                            \
  TG_INLINE TYPE __##H##2##NAME##_##R(T x) { return __float2##NAME##_##R(float(x)); }              \
  TG_INLINE T __##NAME##2##H##_##R(TYPE x) { return __float2##H##_##R(tg_odd(x)); }

#define TG_ROUNDING(T, H, X, R, MODE)                                                              \
  TG_INLINE T __float2##H##_##R(float x) { return __ushort_as_##H(tg_round_##X##_##MODE(x)); }     \
  TG_INTEGER(T, H, int, int, R)                                                                    \
  TG_INTEGER(T, H, uint, unsigned, R)                                                              \
  TG_INTEGER(T, H, ll, long long, R)                                                               \
  TG_INTEGER(T, H, ull, unsigned long long, R)                                                     \
  TG_INLINE short __##H##2short_##R(T x) { return max(min(__##H##2int_##R(x), 32767), -32768); }   \
  TG_INLINE unsigned short __##H##2ushort_##R(T x) { return min(__##H##2uint_##R(x), 65535u); }    \
  TG_INLINE T __short2##H##_##R(short x) { return __int2##H##_##R(x); }                            \
  TG_INLINE T __ushort2##H##_##R(unsigned short x) { return __int2##H##_##R(x); }

// A function of one or two values `a` and `b`, which are floats in FORMULA, and its form for pairs.
#define TG_UNARY(T, P, ONE, TWO, FORMULA)                                                          \
  TG_INLINE T ONE(T x) { float a = x; return T(FORMULA); }                                         \
  TG_INLINE P TWO(P x) { return P(ONE(x.x), ONE(x.y)); }
#define TG_BINARY(T, P, ONE, TWO, FORMULA)                                                         \
  TG_INLINE T ONE(T x, T y) { float a = x, b = y; return T(FORMULA); }                             \
  TG_INLINE P TWO(P x, P y) { return P(ONE(x.x, y.x), ONE(x.y, y.y)); }
#define TG_MATH(T, P, NAME, FORMULA) TG_UNARY(T, P, h##NAME, h2##NAME, FORMULA)

#define TG_ARITHMETIC(T, P, NAME, OP)                                                              \
  TG_BINARY(T, P, __h##NAME, __h##NAME##2, a OP b)                                                 \
  TG_BINARY(T, P, __h##NAME##_rn, __h##NAME##2_rn, a OP b)                                         \
  TG_BINARY(T, P, __h##NAME##_sat, __h##NAME##2_sat, __saturatef(a OP b))                          \
  TG_BINARY(T, P, operator OP, operator OP, a OP b)                                                \
  TG_INLINE T& operator OP##=(T& x, T y) { return x = x OP y; }                                    \
  TG_INLINE P& operator OP##=(P& x, P y) { return x = x OP y; }

#define TG_TEST(T, P, NAME, FORMULA)                                                               \
  TG_INLINE bool __h##NAME(T x, T y) { float a = x, b = y; return FORMULA; }                       \
  TG_INLINE P __h##NAME##2(P x, P y) {                                                             \
    return P(T(float(__h##NAME(x.x, y.x))), T(float(__h##NAME(x.y, y.y))));                        \
  }                                                                                                \
  TG_INLINE bool __hb##NAME##2(P x, P y) { return __h##NAME(x.x, y.x) && __h##NAME(x.y, y.y); }    \
  TG_INLINE unsigned __h##NAME##2_mask(P x, P y) {                                                 \
    return (__h##NAME(x.x, y.x) ? 0xffffu : 0) | (__h##NAME(x.y, y.y) ? 0xffff0000u : 0);          \
  }
#define TG_COMPARISON(T, P, NAME, OP)                                                              \
  TG_TEST(T, P, NAME, a OP b && a == a && b == b)                                                  \
  TG_TEST(T, P, NAME##u, a OP b || a != a || b != b)                                               \
  TG_INLINE bool operator OP(T x, T y) { return float(x) OP float(y); }

#define TG_SHUFFLE(T, P, NAME, LANE)                                                               \
  TG_INLINE T NAME(unsigned mask, T x, LANE lane, int width = 32) {                                \
    x.__x = NAME(mask, unsigned(x.__x), lane, width);                                              \
    return x;                                                                                      \
  }                                                                                                \
  TG_INLINE P NAME(unsigned mask, P x, LANE lane, int width = 32) {                                \
    unsigned word = NAME(mask, x.x.__x | unsigned(x.y.__x) << 16, lane, width);                    \
    x.x.__x = word, x.y.__x = word >> 16;                                                          \
    return x;                                                                                      \
  }

#define TG_HALF(T, P, H, X)                                                                        \
  struct T##_raw { unsigned short x; };                                                            \
  struct alignas(2) T {                                                                            \
    unsigned short __x;                                                                            \
    T() = default;                                                                                 \
    TG_INLINE T(T##_raw raw) : __x(raw.x) {}                                                       \
    TG_INLINE T(float x) : __x(tg_round_##X##_rn(x)) {}                                            \
    TG_INLINE T(double x) : T(tg_odd(x)) {}                                                        \
    TG_INLINE T(int x) : T(tg_odd(x)) {}                                                           \
    TG_INLINE T(unsigned x) : T(tg_odd(x)) {}                                                      \
    TG_INLINE T(long long x) : T(tg_odd(x)) {}                                                     \
    TG_INLINE operator float() const { return tg_widen_##X(__x); }                                 \
    TG_INLINE operator T##_raw() const { return {__x}; }                                           \
  };                                                                                               \
  struct alignas(4) P {                                                                            \
    T x, y;                                                                                        \
    P() = default;                                                                                 \
    TG_INLINE P(T low, T high) : x(low), y(high) {}                                                \
  };                                                                                               \
  TG_INLINE T __ushort_as_##H(unsigned short bits) { return T##_raw{bits}; }                       \
  TG_INLINE T __short_as_##H(short bits) { return __ushort_as_##H(bits); }                         \
  TG_INLINE unsigned short __##H##_as_ushort(T x) { return x.__x; }                                \
  TG_INLINE short __##H##_as_short(T x) { return x.__x; }                                          \
  TG_INLINE float __##H##2float(T x) { return x; }                                                 \
  TG_INLINE T __float2##H(float x) { return T(x); }                                                \
  TG_INLINE T __double2##H(double x) { return T(x); }                                              \
  TG_ROUNDING(T, H, X, rn, rn) TG_ROUNDING(T, H, X, rz, rz)                                        \
  TG_ROUNDING(T, H, X, rd, rm) TG_ROUNDING(T, H, X, ru, rp)                                        \
  TG_INLINE P make_##H##2(T low, T high) { return P(low, high); }                                  \
  TG_INLINE P __halves2##H##2(T low, T high) { return P(low, high); }                              \
  TG_INLINE P __floats2##H##2_rn(float low, float high) { return P(low, high); }                   \
  TG_INLINE P __float2##H##2_rn(float x) { return P(x, x); }                                       \
  TG_INLINE P __float22##H##2_rn(float2 x) { return P(x.x, x.y); }                                 \
  TG_INLINE P __##H##2##H##2(T x) { return P(x, x); }                                              \
  TG_INLINE float2 __##H##22float2(P x) { return make_float2(x.x, x.y); }                          \
  TG_INLINE T __low2##H(P x) { return x.x; }                                                       \
  TG_INLINE T __high2##H(P x) { return x.y; }                                                      \
  TG_INLINE float __low2float(P x) { return x.x; }                                                 \
  TG_INLINE float __high2float(P x) { return x.y; }                                                \
  TG_INLINE P __low2##H##2(P x) { return P(x.x, x.x); }                                            \
  TG_INLINE P __high2##H##2(P x) { return P(x.y, x.y); }                                           \
  TG_INLINE P __lows2##H##2(P a, P b) { return P(a.x, b.x); }                                      \
  TG_INLINE P __highs2##H##2(P a, P b) { return P(a.y, b.y); }                                     \
  TG_INLINE P __lowhigh2highlow(P x) { return P(x.y, x.x); }                                       \
  TG_ARITHMETIC(T, P, add, +) TG_ARITHMETIC(T, P, sub, -)                                          \
  TG_ARITHMETIC(T, P, mul, *) TG_ARITHMETIC(T, P, div, /)                                          \
  TG_INLINE P __h2div(P a, P b) { return a / b; }                                                  \
  TG_UNARY(T, P, __hneg, __hneg2, -a) TG_UNARY(T, P, operator-, operator-, -a)                     \
  TG_UNARY(T, P, __habs, __habs2, fabsf(a))                                                        \
  TG_BINARY(T, P, __hmax, __hmax2, fmaxf(a, b)) TG_BINARY(T, P, __hmin, __hmin2, fminf(a, b))      \
  TG_BINARY(T, P, __hmax_nan, __hmax2_nan, a != a || b != b ? a + b : fmaxf(a, b))                 \
  TG_BINARY(T, P, __hmin_nan, __hmin2_nan, a != a || b != b ? a + b : fminf(a, b))                 \
  TG_INLINE T __hfma(T a, T b, T c) {                                                              \
    asm("fma.rn." #X " %0, %1, %2, %0;" : "+h"(c.__x) : "h"(a.__x), "h"(b.__x));                   \
    return c;                                                                                      \
  }                                                                                                \
  TG_INLINE T __hfma_sat(T a, T b, T c) { return __saturatef(__hfma(a, b, c)); }                   \
  TG_INLINE T __hfma_relu(T a, T b, T c) { return __hmax_nan(__hfma(a, b, c), T(0.f)); }           \
  TG_TERNARY(P, __hfma, __hfma2) TG_TERNARY(P, __hfma_sat, __hfma2_sat)                            \
  TG_TERNARY(P, __hfma_relu, __hfma2_relu)                                                         \
  TG_COMPARISON(T, P, eq, ==) TG_COMPARISON(T, P, ne, !=) TG_COMPARISON(T, P, lt, <)               \
  TG_COMPARISON(T, P, le, <=) TG_COMPARISON(T, P, gt, >) TG_COMPARISON(T, P, ge, >=)               \
  TG_INLINE bool __hisnan(T x) { return x != x; }                                                  \
  TG_INLINE P __hisnan2(P x) { return __hneu2(x, x); }                                             \
  TG_INLINE int __hisinf(T x) { return isinf(float(x)) ? (float(x) < 0 ? -1 : 1) : 0; }            \
  TG_MATH(T, P, sqrt, sqrtf(a)) TG_MATH(T, P, rsqrt, rsqrtf(a)) TG_MATH(T, P, rcp, 1 / a)          \
  TG_MATH(T, P, exp, expf(a)) TG_MATH(T, P, exp2, exp2f(a)) TG_MATH(T, P, exp10, exp10f(a))        \
  TG_MATH(T, P, log, logf(a)) TG_MATH(T, P, log2, log2f(a)) TG_MATH(T, P, log10, log10f(a))        \
  TG_MATH(T, P, sin, sinf(a)) TG_MATH(T, P, cos, cosf(a)) TG_MATH(T, P, tanh, tanhf(a))            \
  TG_MATH(T, P, tanh_approx, tanhf(a)) TG_MATH(T, P, rint, rintf(a))                               \
  TG_MATH(T, P, floor, floorf(a)) TG_MATH(T, P, ceil, ceilf(a)) TG_MATH(T, P, trunc, truncf(a))    \
  TG_SHUFFLE(T, P, __shfl_sync, int) TG_SHUFFLE(T, P, __shfl_xor_sync, int)                        \
  TG_SHUFFLE(T, P, __shfl_up_sync, unsigned) TG_SHUFFLE(T, P, __shfl_down_sync, unsigned)          \
  TG_INLINE T __ldg(const T* at) { return __ushort_as_##H(__ldg(&at->__x)); }                      \
  TG_INLINE P __ldg(const P* at) { return P(__ldg(&at->x), __ldg(&at->y)); }                       \
  TG_INLINE T atomicAdd(T* at, T x) {                                                              \
    unsigned short old = 0, seen;                                                                  \
    do seen = old, old = atomicCAS(&at->__x, seen, (__ushort_as_##H(seen) + x).__x);               \
    while (old != seen);                                                                           \
    return __ushort_as_##H(old);                                                                   \
  }                                                                                                \
  TG_INLINE P atomicAdd(P* at, P x) { return P(atomicAdd(&at->x, x.x), atomicAdd(&at->y, x.y)); }

#define TG_TERNARY(P, ONE, TWO)                                                                    \
  TG_INLINE P TWO(P a, P b, P c) { return P(ONE(a.x, b.x, c.x), ONE(a.y, b.y, c.y)); }

// A number as a float whose last bit is set if any was lost, so that rounding it again is exact.
TG_INLINE float tg_odd(double x) {
  float cut = __double2float_rz(x);
  return __uint_as_float(__float_as_uint(cut) | (cut != x));
}
TG_INLINE float tg_odd(unsigned long long x) {
  float cut = __ull2float_rz(x);
  return __uint_as_float(__float_as_uint(cut) | ((unsigned long long)cut != x));
}
TG_INLINE float tg_odd(long long x) {
  return x < 0 ? -tg_odd(0ull - x) : tg_odd((unsigned long long)x);
}
TG_INLINE float tg_odd(int x) { return tg_odd((long long)x); }
TG_INLINE float tg_odd(unsigned x) { return tg_odd((long long)x); }

#define TG_ROUND(X, MODE)                                                                          \
  TG_INLINE unsigned short tg_round_##X##_##MODE(float x) {                                        \
    unsigned short bits;                                                                           \
    asm("cvt." #MODE "." #X ".f32 %0, %1;" : "=h"(bits) : "f"(x));                                 \
    return bits;                                                                                   \
  }
