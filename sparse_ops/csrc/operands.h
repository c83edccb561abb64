// An instruction's sizes and buffers. No kernel sees a pointer that has not been through here.
#pragma once

#include <stdexcept>
#include <string>

#include "program.h"

namespace samebits {

inline void require(bool ok, const char* what) {
    if (!ok) throw std::invalid_argument(std::string("native core: bad ") + what);
}

struct Operands {
    const Instruction& instruction;
    const Buffer* buffers;
    Index buffer_count;

    Index size(int i, Index most, const char* what, Index least = 1) const {
        require(instruction.sizes[i] >= least && instruction.sizes[i] <= most, what);
        return instruction.sizes[i];
    }

    const Buffer& numbered(Index number, const char* what) const {
        require(number >= 0 && number < buffer_count, what);
        return buffers[number];
    }

    const Buffer& buffer(int i, const char* what) const { return numbered(instruction.operands[i], what); }
    bool has(int i) const { return instruction.operands[i] >= 0 && buffer(i, "operand").address; }

    // At least `outer * inner` elements; dividing cannot overflow.
    template <class T> static T* elements(const Buffer& b, Index outer, Index inner, const char* what) {
        require(b.address && b.address % alignof(T) == 0 && b.bytes / Index(sizeof(T)) >= inner, what);
        require(outer == 1 || b.bytes / Index(sizeof(T)) / inner >= outer, what);
        return reinterpret_cast<T*>(b.address);
    }

    template <class T> T* array(int i, Index outer, Index inner, const char* what) const {
        return elements<T>(buffer(i, what), outer, inner, what);
    }
};

}  // namespace samebits
