// A stand-in for an NVRTC 13.99 that knows compute capability 99.0, and compiles nothing.

#include <nvrtc.h>

// NOLINTBEGIN(readability-*): the names are NVRTC's.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 99;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = 1;
  return NVRTC_SUCCESS;
}
nvrtcResult nvrtcGetSupportedArchs(int* capabilities) {
  *capabilities = 990;
  return NVRTC_SUCCESS;
}

constexpr nvrtcResult kRefused = NVRTC_ERROR_INTERNAL_ERROR;

const char* nvrtcGetErrorString(nvrtcResult) { return "it is a fake"; }
nvrtcResult nvrtcCreateProgram(nvrtcProgram*, const char*, const char*, int, const char* const*,
                               const char* const*) {
  return kRefused;
}
nvrtcResult nvrtcDestroyProgram(nvrtcProgram*) { return kRefused; }
nvrtcResult nvrtcCompileProgram(nvrtcProgram, int, const char* const*) { return kRefused; }
nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram, size_t*) { return kRefused; }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram, char*) { return kRefused; }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram, size_t*) { return kRefused; }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram, char*) { return kRefused; }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram, size_t*) { return kRefused; }
nvrtcResult nvrtcGetPTX(nvrtcProgram, char*) { return kRefused; }
// NOLINTEND(readability-*)
