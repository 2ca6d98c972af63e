// What a kernel needs from the threads around it. `runtime.cpp` provides it.
#pragma once

namespace runtime {

constexpr unsigned SIMD_WIDTH = 32;

// One 16-byte value from each lane of a SIMD group. A lane that did not take part holds NaNs.
struct Exchange {
    alignas(16) unsigned char values[SIMD_WIDTH][16];
    unsigned active;
};

struct Thread {
    void *const *buffers;
    unsigned group[3];
    unsigned index;
    // One lane does its SIMD group's work on matrices. The others only add their operands to this
    // hash, which must be the same in all of them.
    bool leads;
    unsigned long matrix_operands;
};

extern __thread Thread *current;

// `line` tells one place in the source from another.
const Exchange &exchange(const void *value, unsigned bytes, int line);
void barrier(int line);
void *threadgroup_memory(unsigned slot, unsigned long bytes);

// These become whatever reference the kernel's parameter is.
struct Buffer {
    unsigned slot;
    template <class T> operator T &() const { return *(T *)current->buffers[slot]; }
};

struct Threadgroup {
    unsigned slot;
    template <class T> operator T &() const { return *(T *)threadgroup_memory(slot, sizeof(T)); }
};

} // namespace runtime
