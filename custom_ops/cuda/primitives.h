// The instructions through which threads cooperate. On the host, tests/emulation provides them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "arithmetic.h"

namespace qonnx::cuda {

namespace emulated {
bool IsTuring();
void Barrier();
void CopyAsync(void* to, const void* from, int bytes);
void CommitCopies();
void AwaitCopies(int pending_groups);
void LoadMatrices(uint32_t* registers, const void* row);
// `halves` is 2 for m16n8k32, and 1 for m8n8k16.
void Mma(int32_t* c, const uint32_t* a, const uint32_t* b, int halves);
}  // namespace emulated

// sm_75 has no asynchronous copy, and only the smaller matrix instruction.
#if !defined(__CUDA_ARCH__)
#define QONNX_IF_TURING if (emulated::IsTuring())
#elif __CUDA_ARCH__ < 800
#define QONNX_IF_TURING if constexpr (true)
#else
#define QONNX_IF_TURING if constexpr (false)
#endif

QONNX_INLINE void Barrier() {
#ifdef __CUDA_ARCH__
  __syncthreads();
#else
  emulated::Barrier();
#endif
}

// From global to shared memory, both aligned to kBytes. It has arrived after AwaitCopies.
template <int kBytes>
QONNX_INLINE void CopyAsync(void* to, const void* from) {
  QONNX_IF_TURING {
    struct __attribute__((aligned(kBytes), may_alias)) Words {
      uint32_t words[kBytes / 4];
    };
    *static_cast<Words*>(to) = *static_cast<const Words*>(from);
  }
  else {
#ifdef __CUDA_ARCH__
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address),
                 "l"(__cvta_generic_to_global(from)), "n"(kBytes)
                 : "memory");
#else
    emulated::CopyAsync(to, from, kBytes);
#endif
  }
}

// Closes this thread's group of copies, which may be empty.
QONNX_INLINE void CommitCopies() {
#if !defined(__CUDA_ARCH__)
  emulated::CommitCopies();
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's latest kPending groups.
template <int kPending>
QONNX_INLINE void AwaitCopies() {
#if !defined(__CUDA_ARCH__)
  emulated::AwaitCopies(kPending);
#elif __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// For a whole warp. Each lane names 16 bytes of shared memory; see ElementLoaded.
QONNX_INLINE void LoadMatrices(uint32_t (&r)[4], const void* row) {
#ifdef __CUDA_ARCH__
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(row)))
               : "memory");
#else
  emulated::LoadMatrices(r, row);
#endif
}

// sum + the products of four unsigned bytes with four signed ones.
QONNX_INLINE int32_t AddQuad(int32_t sum, uint32_t unsigned_bytes, uint32_t signed_bytes) {
#ifdef __CUDA_ARCH__
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(unsigned_bytes), "r"(signed_bytes));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += uint8_t(unsigned_bytes >> shift) * int8_t(signed_bytes >> shift);
  }
#endif
  return sum;
}

QONNX_INLINE void Mma8x8x16(int32_t* c, uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+r"(c[0]), "+r"(c[1])
               : "r"(a), "r"(b));
#else
  emulated::Mma(c, &a, &b, 1);
#endif
}

// For a whole warp: C[16, 8] += uint8 A[16, 32] times int8 B[32, 8]. The sums wrap round.
QONNX_INLINE void Mma(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  QONNX_IF_TURING {
    Mma8x8x16(c, a[0], b0), Mma8x8x16(c + 2, a[1], b0);
    Mma8x8x16(c, a[2], b1), Mma8x8x16(c + 2, a[3], b1);
  }
  else {
#ifdef __CUDA_ARCH__
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
    const uint32_t b[] = {b0, b1};
    emulated::Mma(c, a, b, 2);
#endif
  }
}

}  // namespace qonnx::cuda
