// The Python face of kernels.h: it cuts the work into tasks for torch's OpenMP threads.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <vector>

#include "kernels.h"

namespace {

using namespace samebits::general;

constexpr Index ROW_BLOCK = 1 << 21;  // doubles of packed rows; each block of them packs the columns again
constexpr Index KEPT = 1 << 24;       // doubles of scratch that a thread may keep
constexpr Index TASK = 1 << 15;       // elements that are worth waking a thread for

struct alignas(64) CacheLine {
    double values[8];
};

// OpenMP's threads do not survive a fork, and waiting for them would hang the child.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

const Kernels* find_kernels(const char* isa) {
    for (const Kernels* kernels : {avx512_kernels(), avx2_kernels(), portable_kernels()})
        if (kernels && !strcmp(kernels->name, isa)) return kernels;
    PyErr_Format(PyExc_ValueError, "general kernels: this processor cannot run %s", isa);
    return nullptr;
}

// Calls run(task, scratch) for each task. A thread keeps its scratch, since fresh pages are slow.
template <class Run> PyObject* share(int threads, Index tasks, Index doubles, Run run) {
    std::atomic<Index> next{0};
    std::atomic<bool> failed{false};
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel num_threads(threads) if (tasks > 1 && !forked)
    try {
        static thread_local std::vector<CacheLine> scratch;
        if (Index(scratch.size()) * 8 <= doubles) scratch = std::vector<CacheLine>(doubles / 8 + 1);
        for (Index task; (task = next++) < tasks;) run(task, scratch[0].values);
        if (doubles > KEPT) scratch = std::vector<CacheLine>();
    } catch (const std::exception&) {
        failed = true;
    }
    Py_END_ALLOW_THREADS
    return failed ? PyErr_NoMemory() : Py_NewRef(Py_None);
}

struct Batch {
    Index address, stride, count, across, along;

    Vectors at(Index i) const { return {reinterpret_cast<const float*>(address) + i * stride, count, across, along}; }
};

PyObject* product(PyObject*, PyObject* args) {
    const char* isa;
    int threads;
    Index batch, length, y;
    Batch a, b;
    if (!PyArg_ParseTuple(args, "sinn(nnnnn)(nnnnn)n", &isa, &threads, &batch, &length, &a.address, &a.stride, &a.count,
                          &a.across, &a.along, &b.address, &b.stride, &b.count, &b.across, &b.along, &y))
        return nullptr;
    const Kernels* k = find_kernels(isa);
    if (!k) return nullptr;
    auto cut = [](Index count, Index parts, Index tile) { return ceil_div(ceil_div(count, parts), tile) * tile; };
    Index row_parts = ceil_div(a.count, std::clamp<Index>(ROW_BLOCK / length, 128, 512)), column_parts = 1;
    // Cutting one side packs the other again, so cut the longer one.
    while (batch * row_parts * column_parts < 4 * threads && batch * row_parts * column_parts % threads &&
           batch * a.count * b.count * length > 16 * TASK)
        (a.count / row_parts > b.count / column_parts ? row_parts : column_parts)++;
    const Index height = cut(a.count, row_parts, k->tile_rows), width = cut(b.count, column_parts, k->tile_columns);
    const Index down = ceil_div(a.count, height), over = ceil_div(b.count, width);
    const Index block = (height > k->tile_rows ? PANELS : 1) * k->tile_columns;
    return share(threads, batch * down * over, (height + block) * length + height * block, [&](Index task, double* scratch) {
        const Index i = task / over / down, row = task / over % down * height, column = task % over * width;
        float* corner = reinterpret_cast<float*>(y) + (i * a.count + row) * b.count + column;
        k->product(a.at(i).part(row, height), b.at(i).part(column, width), length, corner, b.count, scratch);
    });
}

PyObject* total(PyObject*, PyObject* args) {
    const char* isa;
    int threads, squared;
    Index x, outer, length, inner, y;
    if (!PyArg_ParseTuple(args, "sin(nnn)pn", &isa, &threads, &x, &outer, &length, &inner, &squared, &y)) return nullptr;
    const Kernels* k = find_kernels(isa);
    if (!k) return nullptr;
    const Batch all = inner == 1 ? Batch{x, 0, outer, length, 1} : Batch{x, length * inner, inner, 1, inner};
    const Index step = ceil_div(TASK, 16 * length) * 16, parts = ceil_div(all.count, step);
    return share(threads, (inner == 1 ? 1 : outer) * parts, 0, [&](Index task, double*) {
        const Index i = task / parts, first = task % parts * step;
        k->total(all.at(i).part(first, step), length, squared, reinterpret_cast<float*>(y) + i * inner + first);
    });
}

PyObject* evaluate(PyObject*, PyObject* args) {
    const char* isa;
    int threads;
    Index code, numbers, operands, registers, count;
    Formula f;
    if (!PyArg_ParseTuple(args, "si(nn)(nn)(nnn)nnn", &isa, &threads, &code, &f.instructions, &numbers, &f.constants,
                          &operands, &f.inputs, &f.outputs, &registers, &count, &f.columns))
        return nullptr;
    const Kernels* k = find_kernels(isa);
    if (!k) return nullptr;
    f.code = reinterpret_cast<const Instruction*>(code), f.numbers = reinterpret_cast<const double*>(numbers);
    f.operands = reinterpret_cast<const Operand*>(operands);
    return share(threads, ceil_div(count, TASK), registers * REGISTER, [&](Index task, double* scratch) {
        k->evaluate(f, task * TASK, std::min(count, (task + 1) * TASK), scratch);
    });
}

PyMethodDef methods[] = {
    {"product", product, METH_VARARGS, "product(isa, threads, batch, length, rows, columns, y)"},
    {"total", total, METH_VARARGS, "total(isa, threads, x, (outer, length, inner), squared, y)"},
    {"evaluate", evaluate, METH_VARARGS, "evaluate(isa, threads, code, numbers, operands, registers, count, columns)"},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&module); }
