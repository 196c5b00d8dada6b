// Thin wrappers over the PTX that the kernels use. NVRTC has no headers, so the few needed types are here too.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

enum class Format { f16, bf16, e4m3, e5m2, i8, e2m1, f32 };

struct alignas(64) TensorMap {
  u64 opaque[16];
};

constexpr u32 kWholeWarp = 0xffffffff;

DEVICE float minus_infinity() { return __int_as_float(0xff800000); }
DEVICE int lane_id() { return threadIdx.x % 32; }
// Hides a value's origin, so that what rare code derives from it is not computed early and kept in registers.
DEVICE int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}
template <class T>
DEVICE T* opaque(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}
DEVICE int opaque_lane() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane % 32;
}
// Shows the compiler that a value is the same in the whole warp. What follows from it, operands' addresses above all,
// then stays in uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
DEVICE int warp_id() { return uniform(threadIdx.x / 32); }
// True in one lane of a whole warp.
DEVICE bool elected() {
  u32 one;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(one));
  return one;
}
DEVICE u32 processor_id() {
  u32 id;
  asm("mov.u32 %0, %%smid;" : "=r"(id));
  return id;
}
DEVICE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

template <class Int>
__device__ constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

__device__ constexpr int clamped(int value, int least, int most) {
  return value < least ? least : value > most ? most : value;
}

// --- Numbers

// In one instruction.
DEVICE const char* add_product(const char* address, u32 count, u32 stride) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(stride));
  return address;
}

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <Format F>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (F == Format::bf16) asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  else asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// Four FP8 codes to two pairs of float16, which holds them exactly.
template <Format F>
DEVICE uint2 widen(u32 codes) {
  if constexpr (F == Format::e5m2) return {__byte_perm(codes, 0, 0x1404), __byte_perm(codes, 0, 0x3424)};
  uint2 pairs;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

// Four numbers as e4m3.
DEVICE u32 narrow(float2 low, float2 high) {
  u32 codes;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "f"(low.x), "f"(low.y), "f"(high.x), "f"(high.y));
  return codes;
}

// Of a pair of float16.
DEVICE float2 floats_of(u32 halves) {
  float2 wide;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(halves));
  return wide;
}

// A pair of bfloat16, for values that it holds exactly.
DEVICE u32 upper_halves(float2 wide) { return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632); }

// --- Barriers

class Barrier {
 public:
  DEVICE void init(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(at()), "r"(arrivals)); }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(at()) : "memory"); }
  // One lane arrives for its warp. A branch around `arrive` would leave the compiler unsure that the warp stays whole.
  DEVICE void arrive_as_warp() {
    asm volatile(
        "{.reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(at())
        : "memory");
  }
  // The same, and the phase also waits for so many bytes of copies.
  DEVICE void expect_as_warp(int bytes) {
    asm volatile(
        "{.reg .pred one; elect.sync _|one, 0xffffffff; @one mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;}"
        :
        : "r"(at()), "r"(bytes)
        : "memory");
  }
  // For a whole warp. Returns once the phase of this parity has completed; on a new barrier, parity 1 has.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra.uni again;}" ::
            "r"(at()),
        "r"(parity)
        : "memory");
  }
  DEVICE bool has_passed(u32 parity) {
    u32 done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                 : "=r"(done)
                 : "r"(at()), "r"(parity)
                 : "memory");
    return done;
  }
  // The phase does not complete before this thread's plain copies have. It is no arrival.
  DEVICE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(at()) : "memory");
  }
  DEVICE u32 at() const { return shared_address(&state_); }

 private:
  u64 state_;
};

DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }

// Orders this thread's ordinary accesses to shared memory before those of the copy engine and the tensor cores.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_global_async_proxy() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Counts an arrival, publishing earlier writes. The last of `expected` gets true, sees them all, and leaves 0.
DEVICE bool arrive_last(u32* counter, u32 expected) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(expected - 1)
               : "memory");
  return before == expected - 1;
}

// For a whole warp: the counter's next value, after `last` 0.
DEVICE u32 draw_ticket(u32* counter, u32 last) {
  u32 ticket = 0;
  asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; @one atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;}"
               : "+r"(ticket)
               : "l"(counter), "r"(last));
  return __reduce_max_sync(kWholeWarp, ticket);
}

// Counts an event, publishing earlier writes to whoever sees the count in `await_count`.
DEVICE void publish(u32* counter) { asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory"); }
DEVICE void await_count(const u32* counter, u32 expected) {
  for (u32 count = ~expected; count != expected;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
}

// A kernel may start while the one before it ends. Nothing that it may write or read can be used before this.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

template <int N>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}

// --- Copies

template <bool kReadOnce>
DEVICE u64 l2_policy() {
  u64 policy;
  if constexpr (kReadOnce) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Where a box begins in a cache's tensor map (see `Side`).
struct Corner {
  int column, slot, across, page;
};

// What lies outside the tensor arrives as zeros.
DEVICE void copy_box(u32 target, const TensorMap& map, Corner at, Barrier& done, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, 0, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.column), "r"(at.slot), "r"(at.across), "r"(at.page), "r"(done.at()), "l"(policy)
      : "memory");
}

template <int kBytes>
DEVICE void copy_bulk(u32 target, const void* source, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(target),
               "l"(source), "n"(kBytes), "r"(done.at())
               : "memory");
}

// A box, into L2 alone.
DEVICE void prefetch_box(const TensorMap& map, Corner at, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global.L2::cache_hint [%0, {%1, %2, %3, 0, %4}], %5;" ::"l"(&map),
               "r"(at.column), "r"(at.slot), "r"(at.across), "r"(at.page), "l"(policy));
}

// Unless `real`, nothing is read and `source` may be anything.
DEVICE void copy_16_or_zero(u32 target, const void* source, bool real) {
  asm volatile(
      "{.reg .pred zero; setp.eq.b32 zero, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, zero;}" ::"r"(target),
      "l"(source), "r"(int{real})
      : "memory");
}
template <int kBytes>
DEVICE void copy_small_or_zero(u32 target, const void* source, bool real) {
  asm volatile(
      "{.reg .pred zero; setp.eq.b32 zero, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, zero;}" ::"r"(target),
      "l"(source), "r"(int{real}), "n"(kBytes)
      : "memory");
}
// Zeros follow the bytes that are read.
DEVICE void copy_part_of_4(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
DEVICE void copy_part_of_16(u32 target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes) : "memory");
}
// As `copy_small_or_zero`, for what L2 need not keep.
template <int kBytes>
DEVICE void stream_or_zero(u32 target, const void* source, bool real) {
#define STREAM(level)                                                                                           \
  asm volatile("{.reg .pred zero; setp.eq.b32 zero, %2, 0;"                                                     \
               "cp.async." level ".shared.global.L2::cache_hint [%0], [%1], %3, zero, %4;}" ::"r"(target),      \
               "l"(source), "r"(int{real}), "n"(kBytes), "l"(l2_policy<true>())                                 \
               : "memory")
  if constexpr (kBytes == 16) STREAM("cg");
  else STREAM("ca");
#undef STREAM
}
DEVICE void arrive_after_copies(Barrier& done) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(done.at()) : "memory");
}
// These two have no branch, which would cost the code around them its uniform registers.
DEVICE u32 load_4_if(const void* source, bool wanted, u32 otherwise) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global.nc.u32 %0, [%1];}"
               : "+r"(otherwise)
               : "l"(source), "r"(int{wanted}));
  return otherwise;
}
template <Format F>
DEVICE float float_of(u32 bits) {
  return F == Format::bf16 ? __uint_as_float(bits << 16) : floats_of(bits).x;
}
// Or 0.
template <Format F>
DEVICE float load_float_if(const void* source, bool wanted) {
  if constexpr (F == Format::f32) return __uint_as_float(load_4_if(source, wanted, 0));
  u32 bits = 0;
  asm("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global.nc.u16 %0, [%1];}"
      : "+r"(bits)
      : "l"(source), "r"(int{wanted}));
  return float_of<F>(bits);
}
DEVICE void store_16_if(void* target, uint4 data, bool wanted) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.global.cs.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
          target),
      "r"(data.x), "r"(data.y), "r"(data.z), "r"(data.w), "r"(int{wanted})
      : "memory");
}
DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }
// For all threads of the grid: see own_code.py.
#define PREFETCH_CODE(kernel, bytes)                                                                               \
  for (u32 at = 128 * (blockIdx.x + gridDim.x * threadIdx.x); at < u32(bytes); at += 128 * gridDim.x * blockDim.x) \
  asm volatile("{.reg .b64 a; mov.u64 a, " #kernel "; add.u64 a, a, %0; prefetch.global.L2 [a];}" ::"l"(u64{at}))
// Ends a group of copies, and waits until at most kInFlight groups are unfinished.
template <int kInFlight>
DEVICE void pace_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kInFlight>
DEVICE void await_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kInFlight) : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Where the 128-byte swizzle puts a 16-byte piece in a panel of 128-byte rows.
DEVICE u32 swizzled(u32 row, u32 piece) { return row * 128 + (piece ^ row % 8) * 16; }

DEVICE uint4 load_16(u32 address) {
  uint4 data;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(data.x), "=r"(data.y), "=r"(data.z), "=r"(data.w)
               : "r"(address)
               : "memory");
  return data;
}
// Stays after barriers, but the compiler may join it with its neighbours.
template <class T>
DEVICE T load_shared(u32 address, int offset = 0) {
  return *reinterpret_cast<const T*>(static_cast<const char*>(__cvta_shared_to_generic(address)) + offset);
}
DEVICE void store_16(u32 address, uint2 low, uint2 high) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(low.x), "r"(low.y), "r"(high.x),
               "r"(high.y)
               : "memory");
}
DEVICE void store_shared_16_if(u32 address, uint4 data, bool wanted) {
  asm volatile(
      "{.reg .pred wanted; setp.ne.b32 wanted, %5, 0; @wanted st.shared.v4.b32 [%0], {%1, %2, %3, %4};}" ::"r"(address),
      "r"(data.x), "r"(data.y), "r"(data.z), "r"(data.w), "r"(int{wanted})
      : "memory");
}

template <bool kTransposed>
DEVICE uint4 load_matrices(u32 address) {
  uint4 m;
  if constexpr (kTransposed)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  return m;
}

DEVICE void store_matrices(u32 address, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m.x), "r"(m.y),
               "r"(m.z), "r"(m.w)
               : "memory");
}
