/* What every compiled program needs: a way to run its calls, and a matrix product. */
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16, VECTORS = 4 }; /* floats in a register, and registers across a tile */
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2 };
#elif defined(__aarch64__)
enum { LANES = 4, VECTORS = 4 };
#else
enum { LANES = 4, VECTORS = 2 };
#endif
enum { WIDTH = LANES * VECTORS, ROWS = 6, DEPTH = 128 }; /* a panel stays in the first cache */

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef struct { float *at; int64_t set, row, column; } Matrices; /* and their three strides */
typedef struct { Matrices out, left, right; int64_t sets, rows, inner, columns, threads; } Product;

/* A list of calls, each a function, the number of its arguments, and those. It ends with 0. */
void run(const int64_t *calls) {
#if defined(__x86_64__) /* numbers below 1e-38 count as 0, since Intel's are very slow with them */
  unsigned flags = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(flags | 0x8040);
#endif
  for (; calls[0]; calls += 2 + calls[1]) ((void (*)(const int64_t *))calls[0])(calls + 2);
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(flags);
#endif
}

void call(const int64_t *list) { run((const int64_t *)list[0]); }

void copy(const int64_t *given) { memcpy((void *)given[0], (void *)given[1], given[2]); }

/* Interleaving the two halves of a square, log2(LANES) times, transposes it. */
INLINE void interleave(float *restrict to, const float *restrict from) {
#pragma omp simd
  for (int i = 0; i < LANES * LANES / 2; i++)
    to[2 * i] = from[i], to[2 * i + 1] = from[i + LANES * LANES / 2];
}

/* Part of the right matrix, as `depth` aligned rows that end in zeros. */
static void pack(float *restrict panel, Matrices right, int64_t depth, int64_t columns) {
  for (int64_t j = 0; j < columns; j += LANES) {
    const float *from = right.at + j * right.column;
    int64_t k = 0, lanes = LESSER(LANES, columns - j);
    if (lanes == LANES && right.column == 1)
      for (; k < depth; k++) *(Vector *)(panel + k * WIDTH + j) = *(Vector *)(from + k * right.row);
    else if (lanes == LANES && right.row == 1)
      for (; k + LANES <= depth; k += LANES) {
        Vector squares[2][LANES] __attribute__((aligned(64)));
        int side = 0;
        UNROLL for (int i = 0; i < LANES; i++) squares[0][i] = *(Vector *)(from + i * right.column + k);
        UNROLL for (int n = 1; n < LANES; n *= 2, side ^= 1)
          interleave((float *)squares[!side], (float *)squares[side]);
        UNROLL for (int i = 0; i < LANES; i++) *(Vector *)(panel + (k + i) * WIDTH + j) = squares[side][i];
      }
    for (; k < depth; k++) {
      *(Vector *)(panel + k * WIDTH + j) = (Vector){0};
      for (int64_t i = 0; i < lanes; i++) panel[k * WIDTH + j + i] = from[k * right.row + i * right.column];
    }
  }
}

/* Up to ROWS rows of the left matrix times a panel, with all the sums in registers. */
INLINE void tile(const int vectors, Matrices out, Matrices left, const float *panel, int64_t rows,
                 int64_t depth, int64_t columns, int adds) {
  Vector sums[ROWS][VECTORS] = {0};
  const float *from[ROWS];
  UNROLL for (int i = 0; i < ROWS; i++) from[i] = left.at + LESSER(i, rows - 1) * left.row;
  for (int64_t k = 0; k < depth; k++)
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int v = 0; v < vectors; v++)
        sums[i][v] += from[i][k * left.column] * ((Vector *)panel)[k * VECTORS + v];
  if (rows >= ROWS && columns == vectors * LANES) {
    UNROLL for (int i = 0; i < ROWS; i++)
      UNROLL for (int v = 0; v < vectors; v++) {
        Vector *to = (Vector *)(out.at + i * out.row) + v;
        if (adds) *to += sums[i][v];
        else *to = sums[i][v];
      }
    return;
  }
  float edge[ROWS][WIDTH] __attribute__((aligned(64)));
  UNROLL for (int i = 0; i < ROWS; i++)
    UNROLL for (int v = 0; v < vectors; v++) ((Vector *)edge[i])[v] = sums[i][v];
  for (int64_t i = 0; i < LESSER(ROWS, rows); i++, out.at += out.row) {
#pragma omp simd
    for (int64_t j = 0; j < columns; j++) out.at[j] = edge[i][j] + (adds ? out.at[j] : 0);
  }
}

INLINE Matrices at(Matrices whole, int64_t set, int64_t row, int64_t column) {
  whole.at += set * whole.set + row * whole.row + column * whole.column;
  return whole;
}

/* Up to WIDTH columns of one set's product, from one row to another. */
static void strip(const Product *p, int64_t set, int64_t first, int64_t last, int64_t j) {
  float panel[DEPTH * WIDTH] __attribute__((aligned(64)));
  int64_t columns = LESSER(WIDTH, p->columns - j), vectors = (columns + LANES - 1) / LANES;
  for (int64_t k = 0; k < p->inner; k += DEPTH) {
    int64_t depth = LESSER(DEPTH, p->inner - k);
    pack(panel, at(p->right, set, k, j), depth, columns);
    for (int64_t i = first; i < last; i += ROWS) {
      Matrices out = at(p->out, set, i, j), left = at(p->left, set, i, k);
#define TILE(n) tile(n, out, left, panel, last - i, depth, columns, k > 0)
      if (vectors == 1) TILE(1);
      else if (vectors == 2 || VECTORS == 2) TILE(2);
      else if (vectors == 3) TILE(3);
      else TILE(4);
    }
  }
}

/* Each number is summed in the same order, however many threads there are. */
void product(const Product *p) {
  const int64_t height = 86 * ROWS; /* of the rows that stay in the second cache */
  int64_t down = (p->rows + height - 1) / height, across = (p->columns + WIDTH - 1) / WIDTH;
#pragma omp parallel for num_threads(p->threads) if (p->threads > 1)
  for (int64_t n = 0; n < p->sets * down * across; n++) {
    int64_t first = n / across % down * height;
    strip(p, n / across / down, first, LESSER(first + height, p->rows), n % across * WIDTH);
  }
}
