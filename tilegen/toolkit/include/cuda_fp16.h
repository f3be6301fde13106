// Stands in for NVIDIA's header of this name where that is not installed.
#pragma once
#include "tilegen_half.h"

TG_ROUND(f16, rn) TG_ROUND(f16, rz) TG_ROUND(f16, rm) TG_ROUND(f16, rp)

TG_INLINE float tg_widen_f16(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

TG_HALF(__half, __half2, half, f16)
struct __half2_raw { unsigned short x, y; };
using half = __half;
using half2 = __half2;
