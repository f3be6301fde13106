// What every microbenchmark's kernel starts with. The rig defines COUNT and THREADS after it.

typedef unsigned u32;
typedef unsigned long long u64;

// What one block reports. RECORD in rig.py has the same fields.
struct Record {
  u64 start_cycle, stop_cycle, start_ns, stop_ns, multiprocessor, result;
};
struct __align__(64) TensorMap {
  char opaque[128];
};

#define DEVICE __device__ __forceinline__
#define PROBE(...) \
  extern "C" __global__ void __launch_bounds__(THREADS, 1) \
      probe(Record* records, u32* data, u32 trips, u32 value, ##__VA_ARGS__)
#define PTX(text, ...) asm volatile(text ::__VA_ARGS__ : "memory")

extern __shared__ __align__(1024) u32 dynamic_shared[];

DEVICE u64 cycles() {
  u64 now;
  asm volatile("mov.u64 %0, %%clock64;" : "=l"(now)::"memory");
  return now;
}

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
  return now;
}

struct Timer {
  Record record;

  DEVICE void start() {
    record.start_ns = nanoseconds();
    record.start_cycle = cycles();
  }

  DEVICE void stop() {
    record.stop_cycle = cycles();
    record.stop_ns = nanoseconds();
  }

  // `result` must depend on all the timed work, or ptxas deletes that work.
  DEVICE void report(Record* records, u64 result, bool reports = threadIdx.x == 0) {
    u32 multiprocessor;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(multiprocessor));
    record.multiprocessor = multiprocessor;
    record.result = result;
    if (reports) records[blockIdx.x] = record;
  }
};

#define EACH_TRIP _Pragma("unroll 1") for (u32 trip = 0; trip < trips; ++trip)
#define COUNT_TIMES _Pragma("unroll") for (u32 i = 0; i < COUNT; ++i)

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void init_mbarrier(u32 address) {
  PTX("mbarrier.init.shared.b64 [%0], 1;", "r"(address));
#if __CUDA_ARCH__ >= 900
  PTX("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;");
#endif
}

DEVICE void wait(u32 mbarrier, u32 parity) {
#if __CUDA_ARCH__ >= 900
#define WAIT "mbarrier.try_wait"
#else
#define WAIT "mbarrier.test_wait"
#endif
  PTX("{ .reg .pred over; again: " WAIT ".parity.shared.b64 over, [%0], %1; @!over bra again; }",
      "r"(mbarrier), "r"(parity));
}

// Whether this is the warp's chosen lane. ptxas then knows that one lane runs what follows, and
// issues TMA and tcgen05 instructions without a loop over the lanes.
DEVICE bool elect() {
  u32 elected = threadIdx.x % 32 == 0;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
#endif
  return elected;
}
