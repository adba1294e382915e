#pragma once

#include <cstdint>

// What the calling thread spends. Linking meter.cpp replaces the program's operator new.

namespace tpload {

struct Cost {
  double cpu_seconds = 0;
  std::int64_t allocated = 0;  ///< All the bytes that it asked for, freed or not.
  std::int64_t peak = 0;       ///< The most that it held at once.
};

void start_meter();
Cost read_meter();

/// For memory that changes threads: the giver counts it as negative.
void count_memory(std::int64_t bytes);

/// While one exists, what its thread allocates and frees is not counted.
struct Unmetered {
  Unmetered();
  ~Unmetered();
};

}  // namespace tpload
