// Prints the read bandwidth and the float32 multiply-add rate of N threads, as JSON. Usage: limits N
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef float vector __attribute__((vector_size(VECTOR_BYTES)));

enum {
  BUFFER_BYTES = 1 << 30,  // Far beyond any cache.
  HUGE_PAGE = 1 << 21,
  CHAINS = 12,  // Enough independent sums to hide an FMA's latency, and few enough for 16 registers.
  STEPS = 1 << 24,
  TRIES = 3,
};

static int threads;
static vector *buffer;
static volatile float opaque = 0.5f;  // Keeps the compiler from folding or dropping the loops.

static size_t vectors_per_thread(void) { return BUFFER_BYTES / sizeof(vector) / threads; }

static void keep(const vector *sums, int count) {
  float total = 0;
  for (int i = 0; i < count; i++)
    for (size_t lane = 0; lane < sizeof(vector) / sizeof(float); lane++) total += sums[i][lane];
  volatile float sink = total;
  (void)sink;
}

static void *touch(void *rank) {
  memset(buffer + (size_t)rank * vectors_per_thread(), 0x3c, vectors_per_thread() * sizeof(vector));
  return NULL;
}

static inline void *read_streams(size_t rank, int streams) {
  const vector *start = buffer + rank * vectors_per_thread();
  // The odd length keeps the streams off each other's cache sets.
  size_t length = vectors_per_thread() / streams - 67;
  vector sums[8] = {0};
  for (size_t i = 0; i < length; i++)
    for (int s = 0; s < streams; s++) sums[s] += start[s * length + i];
  keep(sums, streams);
  return NULL;
}

// Prefetchers differ in how many streams they serve best.
static void *read_1(void *rank) { return read_streams((size_t)rank, 1); }
static void *read_2(void *rank) { return read_streams((size_t)rank, 2); }
static void *read_4(void *rank) { return read_streams((size_t)rank, 4); }
static void *read_8(void *rank) { return read_streams((size_t)rank, 8); }

static void *multiply(void *rank) {
  vector sums[CHAINS], factor = (vector){0} + opaque, term = (vector){0} + opaque;
  for (int c = 0; c < CHAINS; c++) sums[c] = term + (float)c;
  for (int i = 0; i < STEPS; i++)
    for (int c = 0; c < CHAINS; c++) sums[c] = sums[c] * factor + term;
  keep(sums, CHAINS);
  return rank;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

static double seconds_for(void *(*work)(void *)) {
  pthread_t ids[threads];
  double start = now();
  for (size_t rank = 0; rank < (size_t)threads; rank++)
    if (pthread_create(&ids[rank], NULL, work, (void *)rank)) exit(1);
  for (int rank = 0; rank < threads; rank++) pthread_join(ids[rank], NULL);
  return now() - start;
}

static double fastest(void *(*works[])(void *)) {
  double best = 1e9;
  for (; *works; works++)
    for (int i = 0; i < TRIES; i++) {
      double seconds = seconds_for(*works);
      if (seconds < best) best = seconds;
    }
  return best;
}

int main(int argc, char **argv) {
  threads = argc == 2 ? atoi(argv[1]) : 0;
  buffer = aligned_alloc(HUGE_PAGE, BUFFER_BYTES);
  if (threads < 1 || !buffer) return 1;
  madvise(buffer, BUFFER_BYTES, MADV_HUGEPAGE);
  seconds_for(touch);

  double read_seconds = fastest((void *(*[])(void *)){read_1, read_2, read_4, read_8, NULL});
  double multiply_seconds = fastest((void *(*[])(void *)){multiply, NULL});
  double operations = 2.0 * threads * STEPS * CHAINS * (sizeof(vector) / sizeof(float));
  printf("{\"bytes_per_second\": %g, \"flops\": %g}\n", BUFFER_BYTES / read_seconds, operations / multiply_seconds);
}
