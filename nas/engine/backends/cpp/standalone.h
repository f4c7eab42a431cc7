// All that the kernels need of libc++ beyond its headers, for a build that does not link it.
#define _LIBCPP_VERBOSE_ABORT(...) __builtin_abort()
#include <cstdlib>

void* operator new(std::size_t size) {
  void* memory = std::malloc(size);
  if (!memory) std::abort();
  return memory;
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
