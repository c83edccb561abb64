// The native core without Python, for an emulator or a sanitizer. It reads calls of `run` from its input, and
// answers each with the result and every buffer.
#include <cstdio>
#include <vector>

#include "program.h"

using namespace samebits;

template <class T> std::vector<T> receive() {
    int64_t bytes = 0;
    if (fread(&bytes, sizeof bytes, 1, stdin) != 1) return {};
    std::vector<T> items(bytes / sizeof(T));
    if (bytes && fread(items.data(), bytes, 1, stdin) != 1) return {};
    return items;
}

int main(int, char** arguments) {
    use_threads_of("libgomp.so.1");
    for (std::vector<Shape> shape; !(shape = receive<Shape>()).empty(); fflush(stdout)) {
        auto code = receive<Instruction>();
        auto table = receive<Buffer>();
        std::vector<std::vector<char>> buffers;
        for (Buffer& buffer : table) buffer.address = uint64_t(buffers.emplace_back(receive<char>()).data());
        int64_t used = run(arguments[1], 2, code.data(), code.size(), table.data(), table.size(), shape[0]);
        fwrite(&used, sizeof used, 1, stdout);
        for (const auto& buffer : buffers)
            if (!buffer.empty()) fwrite(buffer.data(), 1, buffer.size(), stdout);
    }
}
