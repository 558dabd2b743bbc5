// Stands in for NVRTC: compiles a kernel with the host's compiler. Its "cubin" is a mark, a length and a library.
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

namespace {

enum Status { SUCCESS = 0, COMPILATION_FAILED = 6 };

// A misaligned vector faults on a card, and an index past a local or shared array corrupts: both trap here.
const std::string COMPILE = "g++ -std=c++17 -O2 -march=native -Wall -Wextra -Werror -fno-strict-aliasing -fPIC -shared"
                            " -fvisibility=hidden -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"
                            " -fcf-protection=none -I. -I'" EMULATOR_FOLDER "' unit.cpp -o kernel.so 2>log";

struct Program {
    std::filesystem::path folder;
    std::string cubin, log;
};

std::string read(const std::filesystem::path& path) {
    std::ifstream file(path, std::ios::binary);
    return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

extern "C" {

// No real release has this number, so the two never share an entry of the disk cache.
Status nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 999, SUCCESS; }

Status nvrtcCreateProgram(Program** out, const char* source, const char*, int count, char** texts, char** names) {
    std::string folder = std::filesystem::temp_directory_path() / "tenon-kernel-XXXXXX";
    if (!mkdtemp(folder.data())) return COMPILATION_FAILED;
    *out = new Program{folder, {}, {}};
    for (int i = 0; i < count; i++) std::ofstream((*out)->folder / names[i]) << texts[i];
    std::ofstream((*out)->folder / "unit.cpp") << "#include \"shim.h\"\n" << source << "#include \"entry.h\"\n";
    return SUCCESS;
}

Status nvrtcCompileProgram(Program* program, int, const char**) {
    const int status = std::system(("cd '" + program->folder.string() + "' && " + COMPILE).c_str());
    const std::string library = read(program->folder / "kernel.so");
    const size_t size = library.size();
    program->cubin = "EMULATED" + std::string(reinterpret_cast<const char*>(&size), sizeof size) + library;
    program->log = read(program->folder / "log");
    return status == 0 ? SUCCESS : COMPILATION_FAILED;
}

Status nvrtcGetCUBINSize(Program* program, size_t* size) { return *size = program->cubin.size(), SUCCESS; }
Status nvrtcGetCUBIN(Program* program, char* out) { return program->cubin.copy(out, std::string::npos), SUCCESS; }
Status nvrtcGetProgramLogSize(Program* program, size_t* size) { return *size = program->log.size() + 1, SUCCESS; }
Status nvrtcGetProgramLog(Program* program, char* out) { return std::strcpy(out, program->log.c_str()), SUCCESS; }

Status nvrtcDestroyProgram(Program** program) {
    std::filesystem::remove_all((*program)->folder);
    delete *program;
    return SUCCESS;
}
}
