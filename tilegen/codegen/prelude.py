"""The CUDA text that precedes every kernel.

It includes no header: TVM's own prelude pulls in `<cuda/std/type_traits>`, which alone takes NVRTC
longer than a whole GEMM does.
"""

BASIC = """\
using int8_t = signed char;   using uint8_t = unsigned char;   using uchar = unsigned char;
using int16_t = short;        using uint16_t = unsigned short; using ushort = unsigned short;
using int32_t = int;          using uint32_t = unsigned int;   using uint = unsigned int;
using int64_t = long long;    using uint64_t = unsigned long long;
struct alignas(64) CUtensorMap { uint64_t opaque[16]; };
#define CUDART_INF_F __int_as_float(0x7f800000)
#define CUDART_NAN_F __int_as_float(0x7fffffff)
"""

#: For CUDA code of the author's, which may use the 16-bit float types.
FOR_AUTHORS = """\
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#define TL_DEVICE __forceinline__ __device__
using half_t = half;
using bfloat16_t = nv_bfloat16;
"""

#: The same, if it mentions the 8-bit ones.
FP8_FOR_AUTHORS = """\
#include <cuda_fp8.h>
using fp8_e4_t = __nv_fp8_e4m3;
using fp8_e5_t = __nv_fp8_e5m2;
"""

#: Each is added if its name occurs in the code.
FUNCTIONS = {
    "tg_shared_base": """\
extern __shared__ __align__(1024) char tg_shared[];
__device__ __forceinline__ int tg_shared_base() { return __cvta_generic_to_shared(tg_shared); }
""",
    "tg_floordiv": """\
template <class T> __device__ __forceinline__ T tg_floordiv(T a, T b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
__device__ __forceinline__ float tg_floordivf(float a, float b) { return floorf(a / b); }
__device__ __forceinline__ double tg_floordiv(double a, double b) { return floor(a / b); }
""",
    "tg_ceildiv": """\
// (a + (b - 1)) // b, without the sum.
template <class T> __device__ __forceinline__ T tg_ceildiv(T a, T b) {
  return b > 0 ? a / b + (a % b > 0) : (a - 1) / b + ((a - 1) % b <= 0);
}
""",
    "tg_floormod": """\
template <class T> __device__ __forceinline__ T tg_toward(T rest, T b) {
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> __device__ __forceinline__ T tg_floormod(T a, T b) {
  return tg_toward(a % b, b);
}
__device__ __forceinline__ float tg_floormodf(float a, float b) {
  return tg_toward(fmodf(a, b), b);
}
__device__ __forceinline__ double tg_floormod(double a, double b) {
  return tg_toward(fmod(a, b), b);
}
""",
    "tg_abs": """\
template <class T> __device__ __forceinline__ T tg_abs(T a) { return a > 0 ? a : -a; }
""",
    "tg_bit_cast": """\
template <class To, class From> __device__ __forceinline__ To tg_bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
""",
    "tg_philox": """\
// Philox4x32-10 (Salmon et al., SC11). Calls that agree in n / 4 are merged by the compiler.
__device__ __forceinline__ uint32_t tg_philox(uint64_t seed, uint64_t sequence, uint64_t n) {
  uint32_t a = n >> 2, b = n >> 34, c = sequence, d = sequence >> 32, k0 = seed, k1 = seed >> 32;
#pragma unroll
  for (int round = 0; round < 10; ++round, k0 += 0x9E3779B9u, k1 += 0xBB67AE85u) {
    uint32_t first = __umulhi(c, 0xCD9E8D57u) ^ b ^ k0, third = __umulhi(a, 0xD2511F53u) ^ d ^ k1;
    b = c * 0xCD9E8D57u, d = a * 0xD2511F53u, a = first, c = third;
  }
  return n & 2 ? (n & 1 ? d : c) : (n & 1 ? b : a);
}
""",
    "tg_peek": """\
template <class T> __device__ __forceinline__ T tg_peek(const void* array, int index) {
  T value;
  memcpy(&value, (const T*)array + index, sizeof(T));
  return value;
}
""",
    "tg_poke": """\
template <class T> __device__ __forceinline__ void tg_poke(void* array, int index, T value) {
  memcpy((T*)array + index, &value, sizeof(T));
}
""",
    "tg_from_minifloat": """\
// A float of 1 + e + m bits whose codes above `top` are NaN.
__device__ __forceinline__ float tg_from_minifloat(uint32_t bits, int e, int m, int top) {
  uint32_t code = bits & ((1 << (e + m)) - 1), rebias = (128 - (1 << (e - 1))) << m;
  float size = __uint_as_float((code + rebias) << (23 - m));
  if (code < 1 << m) size = code * __uint_as_float((rebias + (1 << m) - (m << m)) << (23 - m));
  if (code > top) size = CUDART_NAN_F;
  return __uint_as_float(__float_as_uint(size) | bits >> (e + m) << 31);
}
""",
    "tg_to_minifloat": """\
// Rounds to nearest even and saturates at `top`. NaN stays NaN where the type has one.
__device__ __forceinline__ uint8_t tg_to_minifloat(float value, int e, int m, int top) {
  uint32_t bits = __float_as_uint(value), size = bits & 0x7fffffff, rebias = 128 - (1 << (e - 1));
  if (size > 0x7f800000) return (1 << (e + m)) - 1;
  int code = ((size + (1 << (22 - m)) - 1 + (size >> (23 - m) & 1)) >> (23 - m)) - (rebias << m);
  if (size < (rebias + 1) << 23)
    code = __float2int_rn(__uint_as_float(size) * __uint_as_float((253 - rebias + m) << 23));
  return min(code, top) | bits >> 31 << (e + m);
}
""",
    "tg_from_e8m0": """\
__device__ __forceinline__ float tg_from_e8m0(uint32_t code) {
  return __uint_as_float(code == 0 ? 0x00400000 : code == 255 ? 0x7fffffff : code << 23);
}
""",
    "tg_to_e8m0": """\
// To the nearest power of two, ties upward. Whatever is not positive and finite is NaN.
__device__ __forceinline__ uint8_t tg_to_e8m0(float value) {
  uint32_t bits = __float_as_uint(value);
  if (bits == 0 || bits >= 0x7f800000) return 255;
  return bits <= 0x00400000 ? 0 : min((bits + 0x00400000) >> 23, 254u);
}
""",
}
