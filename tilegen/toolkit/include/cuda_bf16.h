// Stands in for NVIDIA's header of this name where that is not installed.
#pragma once
#include "tilegen_half.h"

TG_ROUND(bf16, rn) TG_ROUND(bf16, rz)

TG_INLINE float tg_widen_bf16(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }

// Before sm_90, cvt lacks these two.
TG_INLINE unsigned short tg_round_bf16_rp(float x) {
  unsigned short cut = tg_round_bf16_rz(x);
  return cut + (tg_widen_bf16(cut) < x);
}
TG_INLINE unsigned short tg_round_bf16_rm(float x) {
  unsigned short cut = tg_round_bf16_rz(x);
  return cut + (tg_widen_bf16(cut) > x);
}

TG_HALF(__nv_bfloat16, __nv_bfloat162, bfloat16, bf16)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
