// Runs a dispatch on the calling thread, with a fiber for each thread of a threadgroup.
//
// A SIMD group runs all the way to its next barrier before another starts, and its lanes run one by
// one between exchanges, each in an order that changes. Threadgroup memory starts as NaNs. So a
// missing barrier gives a wrong result.
#include "runtime.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace runtime {

__thread Thread *current;

namespace {

constexpr unsigned MOST_THREADS = 1024, MOST_SLOTS = 32;
constexpr unsigned long STACK_BYTES = 512 << 10, THREADGROUP_BYTES = 32 << 10;

enum class State { Runs, Exchanges, Waits, Done };

struct Fiber {
    Thread thread;
    State state;
    int line;
    void *stack;
    jmp_buf paused;
};

struct Machine {
    Fiber fibers[MOST_THREADS];
    jmp_buf scheduler;
    void (*kernel)();
    Exchange offered, exchanged;
    alignas(16) unsigned char memory[MOST_SLOTS][THREADGROUP_BYTES];
    unsigned poisoned_slots, random;
    char fault[128];
};

__thread Machine *machine;

Fiber &running() { return machine->fibers[current->index]; }

void pause(State state, int line) {
    Fiber &fiber = running();
    fiber.state = state;
    fiber.line = line;
    if (!_setjmp(fiber.paused)) _longjmp(machine->scheduler, 1);
}

void fiber_main() {
    for (;;) {
        machine->kernel();
        pause(State::Done, 0);
    }
}

// Only the first switch uses a context, which costs a system call.
void resume(Fiber &fiber) {
    current = &fiber.thread;
    if (_setjmp(machine->scheduler)) return;
    if (fiber.stack) _longjmp(fiber.paused, 1);
    ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = fiber.stack = malloc(STACK_BYTES);
    start.uc_stack.ss_size = STACK_BYTES;
    start.uc_link = nullptr;
    makecontext(&start, fiber_main, 0);
    setcontext(&start);
}

bool fail(const char *what, int line) {
    snprintf(machine->fault, sizeof machine->fault, "%s, at line %d", what, line);
    return false;
}

// Visits 0..count from a random start, upwards or downwards.
struct Order {
    unsigned count, start, step;
    explicit Order(unsigned count) : count(count) {
        unsigned bits = (machine->random = machine->random * 1664525 + 1013904223) >> 8;
        start = bits / 2 % count;
        step = bits % 2 ? 1 : count - 1;
    }
    unsigned operator[](unsigned long turn) const { return (start + turn * step) % count; }
};

// Runs until every lane waits at a barrier or is done.
bool run_simd_group(Fiber *lanes) {
    for (int line = 0;; line = 0) {
        memset(machine->offered.values, 0xff, sizeof machine->offered.values);
        machine->offered.active = 0;
        Order order(SIMD_WIDTH);
        for (unsigned turn = 0; turn < SIMD_WIDTH; turn++) {
            Fiber &lane = lanes[order[turn]];
            if (lane.state == State::Waits || lane.state == State::Done) continue;
            resume(lane);
            if (lane.state != State::Exchanges) continue;
            if (line && line != lane.line) return fail("lanes meet at two SIMD operations", line);
            line = lane.line;
        }
        if (!line) break;
        machine->exchanged = machine->offered;
    }
    for (unsigned lane = 1; lane < SIMD_WIDTH; lane++) {
        if (lanes[lane].thread.matrix_operands != lanes[0].thread.matrix_operands)
            return fail("lanes differ in their operations on matrices", lanes[0].line);
    }
    return true;
}

bool run_threadgroup(const Thread &common, unsigned threads) {
    Fiber *fibers = machine->fibers;
    machine->poisoned_slots = 0;
    unsigned leader = Order(SIMD_WIDTH)[0];
    for (unsigned index = 0; index < threads; index++) {
        fibers[index].thread = common;
        fibers[index].thread.index = index;
        fibers[index].thread.leads = index % SIMD_WIDTH == leader;
    }
    do {
        for (unsigned index = 0; index < threads; index++) fibers[index].state = State::Runs;
        Order order(threads / SIMD_WIDTH);
        for (unsigned turn = 0; turn < order.count; turn++) {
            if (!run_simd_group(fibers + order[turn] * SIMD_WIDTH)) return false;
        }
        for (unsigned index = 1; index < threads; index++) {
            int first = fibers[0].line, own = fibers[index].line;
            if (own != first) return fail("not all threads reach a barrier", first ? first : own);
        }
    } while (fibers[0].state == State::Waits);
    return true;
}

// Metal may flush subnormal f32 numbers to zero.
struct FlushSubnormals {
#ifdef __x86_64__
    unsigned before = __builtin_ia32_stmxcsr();
    FlushSubnormals() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~FlushSubnormals() { __builtin_ia32_ldmxcsr(before); }
#endif
};

} // namespace

const Exchange &exchange(const void *value, unsigned bytes, int line) {
    unsigned lane = current->index % SIMD_WIDTH;
    memcpy(machine->offered.values[lane], value, bytes);
    machine->offered.active |= 1u << lane;
    pause(State::Exchanges, line);
    return machine->exchanged;
}

void barrier(int line) { pause(State::Waits, line); }

void *threadgroup_memory(unsigned slot, unsigned long bytes) {
    if (!(machine->poisoned_slots >> slot & 1)) memset(machine->memory[slot], 0xff, bytes);
    machine->poisoned_slots |= 1u << slot;
    return machine->memory[slot];
}

// Returns null, or the rule that the kernel broke.
extern "C" const char *dispatch(void (*kernel)(), unsigned threads, const unsigned grid[3],
                                void *const *buffers) {
    if (threads % SIMD_WIDTH || threads > MOST_THREADS) return "a threadgroup has a wrong size";
    if (!machine) machine = (Machine *)calloc(1, sizeof(Machine));
    machine->kernel = kernel;
    [[maybe_unused]] FlushSubnormals flushing;
    unsigned groups = grid[0] * grid[1] * grid[2];
    if (!groups) return nullptr;
    Order order(groups);
    for (unsigned turn = 0; turn < groups; turn++) {
        unsigned at = order[turn];
        Thread common = {buffers, {at % grid[0], at / grid[0] % grid[1], at / grid[0] / grid[1]}};
        if (run_threadgroup(common, threads)) continue;
        // The fibers are in the middle of the kernel, so they start anew.
        for (Fiber &fiber : machine->fibers) {
            free(fiber.stack);
            fiber.stack = nullptr;
        }
        return machine->fault;
    }
    return nullptr;
}

} // namespace runtime
