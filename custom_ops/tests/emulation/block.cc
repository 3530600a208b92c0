#include "tests/emulation/block.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "cuda/fragments.h"
#include "cuda/primitives.h"

namespace qonnx::cuda::emulated {
namespace {

enum class Wait { kNothing, kLoad, kSmallMma, kMma, kBarrier, kDone };

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Fiber {
  static constexpr size_t kStackBytes = 128 << 10;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  void* place[5];
  bool has_started = false;
  Wait wait = Wait::kNothing;
  // The operands of the warp-wide instruction that it waits at.
  const void* row;
  const uint32_t *a, *b;
  void* result;
  std::vector<Copy> open_copies;
  std::deque<std::vector<Copy>> groups;
};

// The caller runs one block at a time.
std::deque<Fiber> fibers;
unsigned current;
void* scheduler[5];
const std::function<void(unsigned)>* current_body;

void Check(bool condition, const char* problem) {
  if (!condition) std::fprintf(stderr, "emulated CUDA: %s\n", problem), std::abort();
}

// swapcontext would make a system call, and have AddressSanitizer forget the stack's red zones.
#define QONNX_SWITCHES __attribute__((noinline, no_sanitize_address))
QONNX_SWITCHES void Jump(void** to) { __builtin_longjmp(to, 1); }
QONNX_SWITCHES void Switch(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) Jump(to);
}

void Yield(Wait wait) {
  fibers[current].wait = wait;
  Switch(fibers[current].place, scheduler);
}

void FiberMain() {
  for (;;) (*current_body)(current), Yield(Wait::kDone);
}

QONNX_SWITCHES void Start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, Fiber::kStackBytes};
  makecontext(&context, FiberMain, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void Resume(unsigned thread) {
  Fiber& fiber = fibers[current = thread];
  if (fiber.has_started) return Switch(scheduler, fiber.place);
  fiber.has_started = true;
  Start(fiber);
}

void RunLoad(Fiber* const (&lanes)[kWarpLanes]) {
  for (int first = 0; first < kWarpLanes; first += 8) {
    unsigned banks = 0;
    for (int lane = first; lane < first + 8; ++lane) {
      const auto address = reinterpret_cast<uintptr_t>(lanes[lane]->row);
      Check(address % 16 == 0, "a row of ldmatrix is not aligned");
      banks |= 1u << address / 16 % 8;
    }
    Check(banks == 255, "ldmatrix has a bank conflict");
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int value = 0; value < 16; ++value) {
      const Element at = ElementLoaded(lane, value);
      static_cast<uint8_t*>(lanes[lane]->result)[value] =
          static_cast<const uint8_t*>(lanes[at.row]->row)[at.column];
    }
  }
}

// It touches registers alone, and is most of the time.
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void RunMma(
    Fiber* const (&lanes)[kWarpLanes], int halves) {
  int16_t a[16][32] = {}, b[8][32] = {};
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int value = 0; value < 4 * halves * halves; ++value) {
      const Element at = ElementOfA(lane, value);
      a[at.row][at.column] = reinterpret_cast<const uint8_t*>(lanes[lane]->a)[value];
    }
    for (int value = 0; value < 4 * halves; ++value) {
      const Element at = ElementOfB(lane, value);
      b[at.row][at.column] = reinterpret_cast<const int8_t*>(lanes[lane]->b)[value];
    }
  }
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int value = 0; value < 2 * halves; ++value) {
      const Element at = ElementOfC(lane, value);
      int sum = 0;
      for (int k = 0; k < 32; ++k) sum += a[at.row][k] * b[at.column][k];
      static_cast<uint32_t*>(lanes[lane]->result)[value] += sum;
    }
  }
}

// Until the warp is at a barrier, or done.
Wait RunWarp(unsigned warp, bool last_lane_first) {
  Fiber* lanes[kWarpLanes];
  for (int lane = 0; lane < kWarpLanes; ++lane) lanes[lane] = &fibers[warp * kWarpLanes + lane];
  for (;;) {
    for (int i = 0; i < kWarpLanes; ++i) {
      Resume(warp * kWarpLanes + (last_lane_first ? kWarpLanes - 1 - i : i));
    }
    const Wait wait = lanes[0]->wait;
    for (const Fiber* lane : lanes) Check(lane->wait == wait, "a warp diverged");
    if (wait == Wait::kBarrier || wait == Wait::kDone) return wait;
    wait == Wait::kLoad ? RunLoad(lanes) : RunMma(lanes, wait == Wait::kMma ? 2 : 1);
  }
}

}  // namespace

void RunBlock(unsigned threads, bool last_warp_first, const std::function<void(unsigned)>& body) {
  if (fibers.size() < threads) fibers.resize(threads);
  current_body = &body;
  const unsigned warps = threads / kWarpLanes;
  for (Wait wait = Wait::kNothing; wait != Wait::kDone;) {
    for (unsigned i = 0; i < warps; ++i) {
      const Wait own = RunWarp(last_warp_first ? warps - 1 - i : i, last_warp_first);
      Check(i == 0 || own == wait, "a warp skipped a barrier");
      wait = own;
    }
  }
  for (Fiber& fiber : fibers) {
    for (const auto& group : fiber.groups) Check(group.empty(), "a copy was never awaited");
    Check(fiber.open_copies.empty(), "a copy was never committed");
    fiber.groups.clear();
  }
}

bool IsTuring() {
  static const bool is_turing = std::getenv("QONNX_EMULATE_SM75") != nullptr;
  return is_turing;
}

void Barrier() { Yield(Wait::kBarrier); }

void CopyAsync(void* to, const void* from, int bytes) {
  const auto both = reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  Check(both % bytes == 0, "cp.async is not aligned");
  // It may also arrive at once, under a warp that still reads there.
  std::memset(to, 0x5a, bytes);
  fibers[current].open_copies.push_back({to, from, bytes});
}

void CommitCopies() { fibers[current].groups.emplace_back().swap(fibers[current].open_copies); }

void AwaitCopies(int pending_groups) {
  auto& groups = fibers[current].groups;
  for (; groups.size() > static_cast<size_t>(pending_groups); groups.pop_front()) {
    for (const Copy& copy : groups.front()) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

void LoadMatrices(uint32_t* registers, const void* row) {
  fibers[current].row = row, fibers[current].result = registers;
  Yield(Wait::kLoad);
}

void Mma(int32_t* c, const uint32_t* a, const uint32_t* b, int halves) {
  Fiber& fiber = fibers[current];
  fiber.a = a, fiber.b = b, fiber.result = c;
  Yield(halves == 2 ? Wait::kMma : Wait::kSmallMma);
}

}  // namespace qonnx::cuda::emulated
