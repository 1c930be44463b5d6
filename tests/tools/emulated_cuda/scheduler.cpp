// Runs a grid on the host, each CUDA thread as a fiber.
//
// The schedule is an unkind one that CUDA allows: a lane runs alone until it must meet its warp, and a warp until it
// must meet its block. Every other block does so in reverse, and every other launch takes its blocks in reverse.
// Shared memory starts as NaN. Threads that meet at different calls, or after some have returned, fail the launch.
//
// This file is never instrumented. ThreadSanitizer is told of each fiber and of just the order that CUDA promises:
// __syncthreads, __syncwarp and the ends of a kernel order memory; a shuffle or a vote does not. Even and odd blocks
// belong to two teams of fibers with no order between them, so it sees races between blocks too.
#include <cuda_runtime.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <mutex>

extern "C" {  // null unless a sanitizer is loaded
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
[[gnu::weak]] void __tsan_acquire(void* token);
[[gnu::weak]] void __tsan_release(void* token);
[[gnu::weak]] void __asan_poison_memory_region(const volatile void* address, std::size_t bytes);
[[gnu::weak]] void __asan_unpoison_memory_region(const volatile void* address, std::size_t bytes);
}

dim3 threadIdx, blockIdx;

namespace emulation {
namespace {

constexpr unsigned kLanes = 32, kMostThreads = 256;
constexpr std::size_t kStackBytes = 256 << 10, kMostSharedBytes = 48 << 10;

enum class Stop { warp, block, end };

struct Fiber {
  void* registers[5];
  void* sanitizer;
  bool exists;
  Stop stop;
  int line;
  std::uint64_t offered;
  unsigned block_barriers, warp_barriers;
};

// A token is an address through which ThreadSanitizer passes order. Barriers take two in turn, or a thread that runs
// ahead to the next barrier would publish its work to one that has yet to leave the last.
using Tokens = std::uint64_t[2];

struct Team {
  Fiber fibers[kMostThreads];
  Tokens block_barrier, warp_barrier[kMostThreads / kLanes], succession;
  unsigned blocks_run;
  alignas(32) volatile std::uint64_t shared[kMostSharedBytes / 8 + 64];
};

std::mutex one_launch;
Team teams[2];
Team* team;
Fiber host, *running;
std::uint64_t launch_start, launch_end, exchanged[kLanes];
unsigned launches;
void (*kernel_body)(void*);
void* kernel_closure;
const char* failure;
thread_local const char* last_failure;

void acquire(void* token) {
  if (__tsan_acquire) __tsan_acquire(token);
}

void release(void* token) {
  if (__tsan_release) __tsan_release(token);
}

// The builtins cost no system call, unlike swapcontext, and no sanitizer intercepts them.
[[gnu::noinline]] void jump(Fiber& to) { __builtin_longjmp(to.registers, 1); }

[[gnu::noinline]] void transfer(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.sanitizer, /* no order */ 1);
  jump(to);
}

void pause(Stop stop, int line) {
  running->stop = stop;
  running->line = line;
  transfer(*running, host);
}

void fiber_main() {
  for (;;) {
    pause(Stop::end, 0);
    acquire(&launch_start);
    acquire(&team->succession[team->blocks_run % 2]);  // the team's last block is done with the shared memory
    kernel_body(kernel_closure);
    release(&team->succession[(team->blocks_run + 1) % 2]);
    release(&launch_end);
  }
}

[[gnu::noinline]] void create(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  context.uc_stack.ss_size = kStackBytes;
  mprotect(context.uc_stack.ss_sp, 4096, PROT_NONE);
  makecontext(&context, fiber_main, 0);
  fiber.exists = true;
  if (__tsan_create_fiber) fiber.sanitizer = __tsan_create_fiber(0);
  running = &fiber;
  if (!__builtin_setjmp(host.registers)) setcontext(&context);
}

// Until all its lanes wait for the block or have returned.
void run_warp(unsigned first, bool reverse) {
  Fiber* lanes = team->fibers + first;
  bool waiting[kLanes];
  for (unsigned lane = 0; lane < kLanes; ++lane) waiting[lane] = lanes[lane].stop == Stop::end;
  for (bool again = true; again;) {
    again = false;
    for (unsigned step = 0; step < kLanes; ++step) {
      const unsigned lane = reverse ? kLanes - 1 - step : step;
      if (waiting[lane]) continue;
      threadIdx.x = first + lane;
      running = lanes + lane;
      transfer(host, *running);
      waiting[lane] = running->stop != Stop::warp;
      again |= !waiting[lane];
    }
    for (unsigned lane = 0; again && lane < kLanes; ++lane) {
      if (waiting[lane] || lanes[lane].line != lanes[0].line) fail("the lanes of a warp do not meet at the same call");
      exchanged[lane] = lanes[lane].offered;
    }
  }
}

void run_block(unsigned threads, std::size_t shared_bytes, bool reverse) {
  if (__asan_unpoison_memory_region) {
    __asan_poison_memory_region(team->shared, sizeof(team->shared));
    __asan_unpoison_memory_region(team->shared, shared_bytes);
  }
  for (std::size_t word = 0; word < (shared_bytes + 7) / 8; ++word) team->shared[word] = ~std::uint64_t{0};
  Fiber* fibers = team->fibers;
  for (unsigned thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].exists) create(fibers[thread]);
    fibers[thread].stop = Stop::block;
    fibers[thread].block_barriers = fibers[thread].warp_barriers = 0;
  }
  for (bool again = true; again;) {
    for (unsigned first = 0; first < threads; first += kLanes)
      run_warp(reverse ? threads - kLanes - first : first, reverse);
    again = false;
    for (unsigned thread = 0; thread < threads; ++thread) {
      again |= fibers[thread].stop == Stop::block;
      if (fibers[thread].line != fibers[0].line) fail("the threads of a block do not meet at the same barrier");
    }
  }
  ++team->blocks_run;
}

void barrier(Stop stop, int line, std::uint64_t& token) {
  release(&token);
  pause(stop, line);
  acquire(&token);
}

}  // namespace

void fail(const char* message) {
  if (!failure) failure = message;
}

void* shared_memory() { return const_cast<std::uint64_t*>(team->shared); }

void block_barrier(int line) { barrier(Stop::block, line, team->block_barrier[running->block_barriers++ % 2]); }

void warp_barrier(unsigned lanes, int line) {
  if (lanes != ~0u) fail("only whole warps are emulated");
  barrier(Stop::warp, line, team->warp_barrier[threadIdx.x / kLanes][running->warp_barriers++ % 2]);
}

const std::uint64_t* warp_exchange(unsigned lanes, std::uint64_t value, int line) {
  if (lanes != ~0u) fail("only whole warps are emulated");
  running->offered = value;
  pause(Stop::warp, line);
  return exchanged;
}

cudaError_t run_grid(unsigned blocks, unsigned threads, std::size_t shared_bytes, void (*body)(void*), void* closure) {
  const std::lock_guard<std::mutex> lock(one_launch);
  failure = nullptr;
  if (!blocks || !threads || threads % kLanes || threads > kMostThreads || shared_bytes > kMostSharedBytes) {
    fail("invalid launch configuration");
  }
  kernel_body = body;
  kernel_closure = closure;
  if (__tsan_get_current_fiber) host.sanitizer = __tsan_get_current_fiber();
  release(&launch_start);
  ++launches;
  for (unsigned step = 0; step < blocks && !failure; ++step) {
    blockIdx.x = launches % 2 ? step : blocks - 1 - step;
    team = teams + blockIdx.x % 2;
    run_block(threads, shared_bytes, blockIdx.x % 2);
  }
  acquire(&launch_end);
  last_failure = failure;
  return failure ? cudaErrorLaunchFailure : cudaSuccess;
}

}  // namespace emulation

const char* cudaGetErrorString(cudaError_t error) { return error ? emulation::last_failure : "no error"; }
