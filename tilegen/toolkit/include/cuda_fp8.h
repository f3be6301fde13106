// Stands in for NVIDIA's header of this name where that is not installed: E4M3 and E5M2.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"

using __nv_fp8_storage_t = unsigned char;
using __nv_fp8x2_storage_t = unsigned short;
using __nv_fp8x4_storage_t = unsigned;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

// Rounds to nearest even. Past the largest finite code comes NaN in E4M3, and infinity in E5M2.
TG_INLINE unsigned char __nv_cvt_float_to_fp8(float x, int saturation, int kind) {
  int mantissa = kind == __NV_E4M3 ? 3 : 2, bias = kind == __NV_E4M3 ? 7 : 15;
  int largest = kind == __NV_E4M3 ? 0x7e : 0x7b, dropped = 23 - mantissa;
  unsigned bits = __float_as_uint(x), size = bits & 0x7fffffff;
  if (x != x) return 0x7f;
  int code = (size + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
  code -= (127 - bias) << mantissa;
  if (size < (128 - bias) << 23) code = __float2int_rn(fabsf(x) * (1 << (bias - 1 + mantissa)));
  return min(code, largest + (saturation == __NV_NOSAT)) | bits >> 31 << 7;
}

TG_INLINE __half_raw __nv_cvt_fp8_to_halfraw(unsigned char code, int kind) {
  if (kind == __NV_E5M2) return {(unsigned short)(code << 8)};
  if ((code & 0x7f) == 0x7f) return {0x7fff};
  return __half(tg_widen_f16((code & 0x80) << 8 | (code & 0x7f) << 7) * 256);
}

TG_INLINE unsigned char __nv_cvt_double_to_fp8(double x, int saturation, int kind) {
  return __nv_cvt_float_to_fp8(tg_odd(x), saturation, kind);
}
TG_INLINE unsigned char __nv_cvt_halfraw_to_fp8(__half_raw x, int saturation, int kind) {
  return __nv_cvt_float_to_fp8(__half(x), saturation, kind);
}
TG_INLINE unsigned char __nv_cvt_bfloat16raw_to_fp8(__nv_bfloat16_raw x, int saturation, int kind) {
  return __nv_cvt_float_to_fp8(__nv_bfloat16(x), saturation, kind);
}
TG_INLINE unsigned short __nv_cvt_float2_to_fp8x2(float2 x, int saturation, int kind) {
  unsigned low = __nv_cvt_float_to_fp8(x.x, saturation, kind);
  return low | __nv_cvt_float_to_fp8(x.y, saturation, kind) << 8;
}
TG_INLINE unsigned short __nv_cvt_halfraw2_to_fp8x2(__half2 x, int saturation, int kind) {
  return __nv_cvt_float2_to_fp8x2(__half22float2(x), saturation, kind);
}
TG_INLINE unsigned short __nv_cvt_bfloat16raw2_to_fp8x2(__nv_bfloat162 x, int saturation, int kind) {
  return __nv_cvt_float2_to_fp8x2(__bfloat1622float2(x), saturation, kind);
}
TG_INLINE __half2 __nv_cvt_fp8x2_to_halfraw2(unsigned short codes, int kind) {
  return __half2(__nv_cvt_fp8_to_halfraw(codes, kind), __nv_cvt_fp8_to_halfraw(codes >> 8, kind));
}

template <int Kind> struct tg_fp8 {
  unsigned char __x;
  tg_fp8() = default;
  TG_INLINE explicit tg_fp8(float x) : __x(__nv_cvt_float_to_fp8(x, __NV_SATFINITE, Kind)) {}
  TG_INLINE explicit operator __half() const { return __nv_cvt_fp8_to_halfraw(__x, Kind); }
  TG_INLINE explicit operator float() const { return __half(__nv_cvt_fp8_to_halfraw(__x, Kind)); }
  TG_INLINE explicit operator __nv_bfloat16() const { return float(*this); }
};

template <int Kind> struct tg_fp8x2 {
  unsigned short __x;
  tg_fp8x2() = default;
  TG_INLINE explicit tg_fp8x2(float2 x) : __x(__nv_cvt_float2_to_fp8x2(x, __NV_SATFINITE, Kind)) {}
  TG_INLINE explicit tg_fp8x2(__half2 x) : tg_fp8x2(__half22float2(x)) {}
  TG_INLINE explicit tg_fp8x2(__nv_bfloat162 x) : tg_fp8x2(__bfloat1622float2(x)) {}
  TG_INLINE explicit operator __half2() const { return __nv_cvt_fp8x2_to_halfraw2(__x, Kind); }
  TG_INLINE explicit operator float2() const {
    return __half22float2(__nv_cvt_fp8x2_to_halfraw2(__x, Kind));
  }
};

template <int Kind> struct tg_fp8x4 {
  unsigned __x;
  tg_fp8x4() = default;
  TG_INLINE explicit tg_fp8x4(float4 x) {
    unsigned high = tg_fp8x2<Kind>(make_float2(x.z, x.w)).__x;
    __x = tg_fp8x2<Kind>(make_float2(x.x, x.y)).__x | high << 16;
  }
  TG_INLINE explicit operator float4() const {
    __half2 a = __nv_cvt_fp8x2_to_halfraw2(__x, Kind);
    __half2 b = __nv_cvt_fp8x2_to_halfraw2(__x >> 16, Kind);
    return make_float4(a.x, a.y, b.x, b.y);
  }
};

using __nv_fp8_e4m3 = tg_fp8<__NV_E4M3>;
using __nv_fp8_e5m2 = tg_fp8<__NV_E5M2>;
using __nv_fp8x2_e4m3 = tg_fp8x2<__NV_E4M3>;
using __nv_fp8x2_e5m2 = tg_fp8x2<__NV_E5M2>;
using __nv_fp8x4_e4m3 = tg_fp8x4<__NV_E4M3>;
using __nv_fp8x4_e5m2 = tg_fp8x4<__NV_E5M2>;
