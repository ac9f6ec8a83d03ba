// Enough of CUDA for g++ to compile a kernel's unchanged text. Blocks run one after another. If the kernel has a
// barrier, each thread is a fiber that runs until it reaches one, so a missing barrier lets a thread run far ahead.
#include <math.h>
#include <setjmp.h>
#include <signal.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))

static struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
template <typename T> T atomicAdd(T* at, T value) { return (*at += value) - value; }

extern char __start_shared_memory[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared_memory[] __attribute__((weak, visibility("hidden")));

namespace emulator {

enum Outcome { finished, bad_address, undefined_behaviour, divergent_barrier };
constexpr int most_threads = 1024, stack_bytes = 64 << 10, done = -1;

static jmp_buf scheduler, fibers[most_threads];
static sigjmp_buf escape;
static int waiting_at[most_threads];
static void (*kernel_call)();

// Unlike swapcontext, this makes no system call.
inline void yield(int line) {
    waiting_at[threadIdx.x] = line;
    if (!_setjmp(fibers[threadIdx.x])) _longjmp(scheduler, 1);
}

static void fiber() {
    for (;;) {
        yield(done);
        kernel_call();
    }
}

static void start_fibers() {
    alignas(64) static char stacks[most_threads][stack_bytes];
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
        static ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, stack_bytes};
        makecontext(&context, fiber, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
}

__attribute__((noinline)) static void resume() {
    if (!_setjmp(scheduler)) _longjmp(fibers[threadIdx.x], 1);
}

static void run_block(bool has_barrier, bool backwards) {
    if (__start_shared_memory) memset(__start_shared_memory, 0xFF, __stop_shared_memory - __start_shared_memory);
    do {
        for (unsigned turn = 0; turn < blockDim.x; ++turn) {
            threadIdx.x = backwards ? blockDim.x - 1 - turn : turn;
            has_barrier ? resume() : kernel_call();
        }
        for (unsigned thread = 0; has_barrier && thread < blockDim.x; ++thread) {
            if (waiting_at[thread] != waiting_at[0]) siglongjmp(escape, divergent_barrier);
        }
    } while (has_barrier && waiting_at[0] != done);
}

static void on_signal(int signal) { siglongjmp(escape, signal == SIGSEGV ? bad_address : undefined_behaviour); }

static int run_grid(unsigned grid, unsigned block, bool has_barrier, bool backwards) {
    // The sanitizer traps: with SIGILL on x86, and with SIGTRAP on Arm.
    const int signals[] = {SIGSEGV, SIGILL, SIGTRAP, SIGFPE};
    struct sigaction ours = {}, earlier[4];
    ours.sa_handler = on_signal;
    for (int i = 0; i < 4; ++i) sigaction(signals[i], &ours, &earlier[i]);
    const int outcome = sigsetjmp(escape, 1);
    if (outcome == finished) {
        gridDim.x = grid;
        blockDim.x = block;
        if (has_barrier) start_fibers();
        for (unsigned turn = 0; turn < grid; ++turn) {
            blockIdx.x = backwards ? grid - 1 - turn : turn;
            run_block(has_barrier, backwards);
        }
    }
    for (int i = 0; i < 4; ++i) sigaction(signals[i], &earlier[i], nullptr);
    return outcome;
}

// As the driver does, each parameter is read from its own address, at the size that the compiler gave it.
static void** arguments;

template <int... places, typename... Parameters>
void call_with(void (*kernel)(Parameters...)) {
    if constexpr (sizeof...(places) == sizeof...(Parameters)) kernel(*static_cast<Parameters*>(arguments[places])...);
    else call_with<places..., sizeof...(places)>(kernel);
}

template <typename... Parameters>
int size_of(void (*)(Parameters...), unsigned place) {
    const int sizes[] = {sizeof(Parameters)...};
    return place < sizeof...(Parameters) ? sizes[place] : 0;
}

template <typename T> constexpr int use = 0;
template <typename T> constexpr int use<const T*> = 1;
template <typename T> constexpr int use<T*> = 2;

template <typename... Parameters>
int use_of(void (*)(Parameters...), unsigned place) {
    const int uses[] = {use<Parameters>...};
    return uses[place];
}

}  // namespace emulator

#define __syncthreads() emulator::yield(__LINE__)

#define EMULATE(kernel) \
    extern "C" int size_in_##kernel(unsigned place) { return emulator::size_of(kernel, place); } \
    extern "C" int use_in_##kernel(unsigned place) { return emulator::use_of(kernel, place); } \
    extern "C" int run_##kernel(unsigned grid, unsigned block, void** arguments, bool has_barrier, bool backwards) { \
        emulator::arguments = arguments; \
        emulator::kernel_call = [] { emulator::call_with(kernel); }; \
        return emulator::run_grid(grid, block, has_barrier, backwards); \
    }
