// A GPU and its driver for the real launcher.cc, on an x86-64 CPU. A block's threads are fibers.
//
// It is as unkind as a card may be. Fresh memory holds NaNs. A copy lands only when it is waited
// for. A warp runs as far ahead of the others as the barriers let it. A kernel that starts early
// sees its chain's results as they were before the chain wrote them, until it waits.

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <vector>

#include "launcher.cc"
// The built-ins' names would clash with the standard library's, so this comes last.
#include "device.cuh"

uint3 threadIdx, blockIdx;
uint4* shared_memory;

// Saves the registers that a call must keep, and resumes the stack `to`.
extern "C" void switch_stack(void** from, void* to);
asm(R"(.text
  .type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace {

constexpr int kInvalidValue = 1, kMisalignedAddress = 716, kLaunchFailed = 719;  // CUresults.
constexpr size_t kStackBytes = 256 << 10;

enum State { kRunnable, kAtShuffle, kAtMma, kAtBarrier, kEnded };

struct Copy {
  uint4 bytes;
  uint4* to;
  int group;
};

struct Fiber {
  void* stack_pointer;
  State state;
  bool has_waited;
  std::deque<Copy> copies;
  int groups;  // Of copies, so far.
  // Its operands in a shuffle or an mma.
  u32 words[6];
  int source_lane;
  float* sums;
};

struct Function {
  void (*run)(Buffers);
  unsigned most_shared_bytes = 48 << 10;
};

// A private copy of one of the custom call's buffers. It has no spare byte, for AddressSanitizer.
struct Memory {
  size_t size;
  std::unique_ptr<char[]> bytes;
  bool is_result;
  std::vector<char> stale;  // A result as it was when the card was last idle.
};

std::mutex card_mutex;
int card_shared_bytes;
bool card_overlaps_kernels, runs_warps_backwards;
long early_launches;
std::map<void*, Memory> memories;  // By XLA's address.

Fiber fibers[kThreads], *current;
void* scheduler_stack;
const Function* function;
Buffers buffers;
bool sees_stale_results;
int fault;

void stop_at(State state) {
  current->state = state;
  switch_stack(&current->stack_pointer, scheduler_stack);
}

[[noreturn]] void run_fiber() {
  for (;;) {
    function->run(buffers);
    stop_at(kEnded);
  }
}

void make_fibers() {
  static char* stacks = static_cast<char*>(std::malloc(kThreads * kStackBytes));
  for (int i = 0; i < kThreads; ++i) {
    void** top = reinterpret_cast<void**>(stacks + (i + 1) * kStackBytes) - 8;
    top[6] = reinterpret_cast<void*>(run_fiber);  // Above the six registers.
    fibers[i].stack_pointer = top;
  }
}

// The layouts of the fragments are those of mma.m16n8k16 in the PTX manual.
void multiply(Fiber* warp) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const int group = lane / 4, k = lane % 4 * 2;
    for (int i = 0; i < 6; ++i) {
      const u32 word = warp[lane].words[i];
      const float low = __uint_as_float(word << 16), high = __uint_as_float(word & 0xffff0000);
      if (i < 4) a[group + i % 2 * 8][k + i / 2 * 8] = low, a[group + i % 2 * 8][k + i / 2 * 8 + 1] = high;
      else b[k + (i - 4) * 8][group] = low, b[k + (i - 4) * 8 + 1][group] = high;
    }
  }
  for (int row = 0; row < 16; ++row)
    for (int k = 0; k < 16; ++k)
      for (int column = 0; column < 8; ++column) c[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) warp[lane].sums[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

// Until all of its lanes are at a barrier, or have ended.
void run_warp(Fiber* warp) {
  while (!fault) {
    int together = 0;
    for (current = warp; current < warp + 32; ++current) {
      threadIdx.x = current - fibers;
      if (current->state == kRunnable) switch_stack(&scheduler_stack, current->stack_pointer);
      together += current->state == kAtShuffle || current->state == kAtMma;
    }
    if (!together) return;
    if (!std::all_of(warp, warp + 32, [&](Fiber& lane) { return lane.state == warp->state; })) {
      fault = kLaunchFailed;  // Some lanes left out an instruction that needs them all.
    } else if (warp->state == kAtMma) {
      multiply(warp);
    } else {
      for (int i = 0; i < 32; ++i) warp[i].words[1] = warp[warp[i].source_lane % 32].words[0];
    }
    for (int i = 0; i < 32; ++i) warp[i].state = kRunnable;
  }
}

void swap_stale_results() {
  for (auto& [_, memory] : memories) {
    const bool is_used = std::count(buffers.at, buffers.at + 16, memory.bytes.get());
    if (is_used) std::swap_ranges(memory.stale.begin(), memory.stale.end(), memory.bytes.get());
  }
  sees_stale_results = !sees_stale_results;
}

void run_block(unsigned shared_bytes, bool starts_early) {
  std::unique_ptr<char[]> shared(new char[shared_bytes]);
  shared_memory = static_cast<uint4*>(std::memset(shared.get(), 0xff, shared_bytes));
  for (Fiber& fiber : fibers) {
    fiber.state = kRunnable;
    fiber.has_waited = false;
    fiber.copies.clear();
  }
  auto all = [](auto holds) { return std::all_of(fibers, fibers + kThreads, holds); };
  auto has_waited = [](Fiber& fiber) { return fiber.has_waited; };
  if (starts_early) swap_stale_results();
  while (!fault && !all([](Fiber& fiber) { return fiber.state == kEnded; })) {
    for (int i = 0; i < kThreads; i += 32) run_warp(fibers + (runs_warps_backwards ? kThreads - 32 - i : i));
    if (sees_stale_results && all(has_waited)) swap_stale_results();
    for (Fiber& fiber : fibers)
      if (fiber.state == kAtBarrier) fiber.state = kRunnable;
  }
  if (!fault && !all(has_waited)) fault = kLaunchFailed;  // It could end before an earlier kernel.
  runs_warps_backwards = !runs_warps_backwards;
}

ffi::Error emulate(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  std::lock_guard lock(card_mutex);
  auto buffer = [&](int64_t place) {
    return place < 0 ? **results.get<ffi::AnyBuffer>(~place) : *operands.get<ffi::AnyBuffer>(place);
  };
  // The operands come first, so that a result in an operand's place begins with its bytes.
  memories.clear();
  for (int64_t place = operands.size() - 1; place >= -int64_t(results.size()); --place) {
    const ffi::AnyBuffer given = buffer(place);
    Memory& memory = memories[given.untyped_data()];
    memory.is_result |= place < 0;
    if (memory.bytes) continue;
    memory.size = given.size_bytes();
    memory.bytes.reset(new char[memory.size]);
    if (place < 0) std::memset(memory.bytes.get(), 0xff, memory.size);
    else std::memcpy(memory.bytes.get(), given.untyped_data(), memory.size);
  }
  ffi::Error outcome = launch_chain(nullptr, attributes, [&](int64_t place) {
    return memories[buffer(place).untyped_data()].bytes.get();
  });
  for (auto& [address, memory] : memories) {
    if (memory.is_result) std::memcpy(address, memory.bytes.get(), memory.size);
    else if (std::memcmp(address, memory.bytes.get(), memory.size))
      outcome = ffi::Error::Internal("A kernel wrote to an operand.");
  }
  memories.clear();
  return outcome;
}

}  // namespace

// What device.cuh declares.

void __syncthreads() { stop_at(kAtBarrier); }

void wait_for_previous_kernel() {
  current->has_waited = true;
  if (sees_stale_results) stop_at(kAtBarrier);
}

u32 shuffle(u32 value, int lane) {
  current->words[0] = value;
  current->source_lane = lane;
  stop_at(kAtShuffle);
  return current->words[1];
}

void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  const u32 words[] = {a0, a1, a2, a3, b0, b1};
  std::memcpy(current->words, words, sizeof words);
  current->sums = c;
  stop_at(kAtMma);
}

void copy_async(uint4* to, const void* from, bool is_wanted) {
  if ((uintptr_t(to) | uintptr_t(from)) % 16) {
    fault = kMisalignedAddress;
    return;
  }
  const uint4 bytes = *static_cast<const uint4*>(from);  // Its address must be valid either way.
  current->copies.push_back({is_wanted ? bytes : uint4{}, to, current->groups});
  std::memset(to, 0xff, sizeof *to);
}

void commit_copies() { ++current->groups; }

void finish_copies(int pending_groups) {
  auto& copies = current->copies;
  for (; !copies.empty() && copies.front().group < current->groups - pending_groups; copies.pop_front())
    *copies.front().to = copies.front().bytes;
}

// The driver's functions that launcher.cc calls.

extern "C" {

int cuDevicePrimaryCtxRetain(void**, int) { return 0; }
int cuCtxPushCurrent_v2(void*) { return 0; }
int cuCtxPopCurrent_v2(void**) { return 0; }

// An image is the size of a shared library, and then that library.
int cuModuleLoadData(void** module, const char* image) {
  char path[] = "/tmp/emulated-kernel-XXXXXX";
  const int file = mkstemp(path);
  const ssize_t size = *reinterpret_cast<const int64_t*>(image);
  *module = write(file, image + 8, size) == size ? dlopen(path, RTLD_NOW) : nullptr;
  close(file);
  unlink(path);
  return *module ? 0 : kInvalidValue;
}

int cuModuleGetFunction(void** found, void* module, const char* name) {
  void* symbol = dlsym(module, name);
  *found = new Function{reinterpret_cast<void (*)(Buffers)>(symbol)};
  return symbol ? 0 : kInvalidValue;
}

int cuFuncSetAttribute(void* kernel, int attribute, int value) {
  static_cast<Function*>(kernel)->most_shared_bytes = value;
  return attribute == kMaxDynamicSharedBytes && value <= card_shared_bytes ? 0 : kInvalidValue;
}

int cuLaunchKernelEx(const LaunchConfig* config, void* kernel, void** parameters, void**) {
  function = static_cast<Function*>(kernel);
  buffers = *static_cast<Buffers*>(parameters[0]);
  const bool starts_early = config->attribute_count;
  const auto [width, height, depth] = config->grid;
  const size_t blocks = size_t(width) * height * depth;
  if (!blocks || config->shared_bytes > function->most_shared_bytes) return kInvalidValue;
  if (starts_early && !card_overlaps_kernels) return kInvalidValue;
  early_launches += starts_early;
  for (auto& [_, memory] : memories)
    if (memory.is_result && !starts_early) memory.stale.assign(&memory.bytes[0], memory.bytes.get() + memory.size);

  make_fibers();
  fault = sees_stale_results = 0;
  for (size_t block = 0; block < blocks && !fault; ++block) {
    blockIdx = {u32(block % width), u32(block / width % height), u32(block / width / height)};
    // Hiding the results takes long, and all blocks run the same code.
    run_block(config->shared_bytes, starts_early && (block == 0 || block == blocks - 1));
  }
  return fault;
}

// For emulator.py.

void emulate_card(int shared_bytes, int overlaps_kernels) {
  card_shared_bytes = shared_bytes;
  card_overlaps_kernels = overlaps_kernels;
}

long count_early_launches() { return early_launches; }

}  // extern "C"

XLA_FFI_DEFINE_HANDLER_SYMBOL(emulated_launch, emulate,
                              ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
