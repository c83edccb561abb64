// The Python face of program.h.
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <stdexcept>
#include <string>

#include "program.h"

namespace {

using namespace samebits;

template <class T> struct Table {
    Py_buffer view{};

    ~Table() { PyBuffer_Release(&view); }
    const T* rows() const { return static_cast<const T*>(view.buf); }
    Index count() const { return view.len / sizeof(T); }
    bool is_whole() const { return view.len % sizeof(T) == 0 && uintptr_t(view.buf) % alignof(T) == 0; }
};

PyObject* run_program(PyObject*, PyObject* args) {
    const char* isa;
    int threads, used = 0;
    long long tokens, sequences, keys, held, capacity;
    Table<Instruction> code;
    Table<Buffer> buffers;
    if (!PyArg_ParseTuple(args, "siy*y*(LLLLL)", &isa, &threads, &code.view, &buffers.view, &tokens, &sequences, &keys,
                          &held, &capacity))
        return nullptr;
    if (!code.is_whole() || !buffers.is_whole())
        return PyErr_Format(PyExc_ValueError, "native core: bad instruction or buffer table");

    PyObject* error = nullptr;
    std::string message;
    Py_BEGIN_ALLOW_THREADS
    try {
        used = run(isa, threads, code.rows(), code.count(), buffers.rows(), buffers.count(),
                   {tokens, sequences, keys, held, capacity});
    } catch (const std::invalid_argument& e) {
        error = PyExc_ValueError, message = e.what();
    } catch (const std::exception& e) {
        error = PyExc_MemoryError, message = e.what();
    }
    Py_END_ALLOW_THREADS
    return error ? PyErr_Format(error, "%s", message.c_str()) : PyLong_FromLong(used);
}

PyObject* use_threads(PyObject*, PyObject* path) try {
    const char* name = PyBytes_AsString(path);
    if (!name) return nullptr;
    use_threads_of(name);
    return Py_NewRef(Py_None);
} catch (const std::invalid_argument& e) {
    return PyErr_Format(PyExc_ImportError, "%s", e.what());
}

PyObject* list_instruction_sets(PyObject*, PyObject*) {
    std::string names;
    for (const Kernels* kernels : instruction_sets()) names += std::string(kernels->name) + " ";
    return PyUnicode_FromString(names.c_str());
}

PyMethodDef methods[] = {
    {"run", run_program, METH_VARARGS, "run(isa, threads, code, buffers, shape) -> the product kernels that ran"},
    {"use_threads_of", use_threads, METH_O, "Runs on the OpenMP threads of the library at this path, which is bytes."},
    {"instruction_sets", list_instruction_sets, METH_NOARGS, "The names that `run` takes here, fastest first."},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_core", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__core() { return PyModule_Create(&module); }
