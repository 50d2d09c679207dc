// Calls kernels with arguments that Python has packed: one kernel, or a recorded list of them.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "pool.h"

namespace eagle {

// One argument, as Python's `struct` packs it.
union Word {
  int64_t integer;
  double real;
  void* pointer;
};

constexpr int kMaxArguments = 10;

struct Kernel {
  const char* name;
  const char* signature;  // in the notation of `struct`, without the pool
  void (*call)(Pool&, const Word*);
};

// Argument i is `constants[i] + variables[variable_ids[i]]`. Variable 0 is zero.
struct RecordedCall {
  int64_t kernel;
  int64_t constants[kMaxArguments];
  int64_t variable_ids[kMaxArguments];
};

inline void replay(Pool& pool, const Kernel* kernels, const RecordedCall* calls, int64_t count,
                   const int64_t* variables) {
  for (const RecordedCall* call = calls; call < calls + count; call++) {
    Word words[kMaxArguments];
    for (int i = 0; i < kMaxArguments; i++)
      words[i].integer = call->constants[i] + variables[call->variable_ids[i]];
    kernels[call->kernel].call(pool, words);
  }
}

template <class Type>
constexpr char kFormat = std::is_pointer_v<Type> ? 'P' : std::is_floating_point_v<Type> ? 'd' : 'q';

template <class Type>
Type unpack(Word word) {
  if constexpr (kFormat<Type> == 'P') return static_cast<Type>(word.pointer);
  else if constexpr (kFormat<Type> == 'd') return word.real;
  else return static_cast<Type>(word.integer);
}

// Makes a `Kernel` of any function `void(Pool&, pointers and numbers...)`.
template <auto Function>
struct Binding;

template <class... Types, void (*Function)(Pool&, Types...)>
struct Binding<Function> {
  static_assert(sizeof...(Types) <= kMaxArguments);
  static constexpr char kSignature[] = {kFormat<Types>..., 0};

  template <size_t... Indices>
  static void call_with(Pool& pool, const Word* words, std::index_sequence<Indices...>) {
    Function(pool, unpack<Types>(words[Indices])...);
  }

  static void call(Pool& pool, const Word* words) {
    call_with(pool, words, std::index_sequence_for<Types...>{});
  }
};

#define KERNEL(function) Kernel{#function, Binding<function>::kSignature, Binding<function>::call}

}  // namespace eagle
