// Loops on PyTorch's own OpenMP threads. Calling its runtime directly spares the compiler from having OpenMP,
// and the process from a second pool of threads that would fight the first for the cores.
#pragma once
#include "vectors.h"

// Filled in by library.py. Without a runtime, the caller does every part.
struct Team {
  void (*run)(void (*work)(void*), void* data, unsigned threads, unsigned flags);
  int (*member)();
  int (*size)();
};

extern "C" { Team nas_team; }

template <class Body> void share_out(Index parts, Index threads, Body body) {
  auto work = [&] {
    const Index first = nas_team.run ? nas_team.member() : 0, step = nas_team.run ? nas_team.size() : 1;
    for (Index part = first; part < parts; part += step) body(part);
  };
  if (!nas_team.run) return work();
  nas_team.run([](void* data) { (*static_cast<decltype(work)*>(data))(); }, &work, threads, 0);
}
