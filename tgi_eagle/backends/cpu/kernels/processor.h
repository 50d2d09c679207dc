// Which builds of the kernels this processor runs.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace eagle {

#if defined(__x86_64__)

// Older compilers know neither of these two by name.

inline bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

// Linux lets a process use the tile registers once it has asked for them.
inline bool acquire_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  const bool has_int8_tiles = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3;
  return has_int8_tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

#endif

inline bool is_amd() {
#if defined(__x86_64__)
  unsigned a, b, c, d;
  return __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
#else
  return false;
#endif
}

inline bool supports(std::string_view name) {
#if defined(__x86_64__)
  if (name == "avx2") return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx_vnni") return supports("avx2") && has_avx_vnni();
  if (name == "avx512")
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq");
  if (name == "avx512_vnni") return supports("avx512") && __builtin_cpu_supports("avx512vnni");
  if (name == "amx") return supports("avx512_vnni") && acquire_amx();
#endif
  return name == "baseline";
}

}  // namespace eagle
