/* Functions with no branches and no calls, so that the loops which use them are vectorised. */
#include <stdint.h>

#define INLINE static inline __attribute__((always_inline))
#define LN_2_HIGH 0.693359375f /* has few bits, so that its multiples are exact */
#define LN_2_LOW -2.12194440e-4f

typedef union { float number; int32_t bits; } Float;

/* 2^n e^r with |r| <= ln(2) / 2, and Taylor's series for e^r. */
INLINE float exp_(float x) {
  const float round = 12582912.0f; /* adding 1.5 * 2^23 leaves n in the lowest bits */
  Float n = {x * 1.44269504f + round};
  float whole = n.number - round, r = x - whole * LN_2_HIGH - whole * LN_2_LOW;
  float series = 1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24
      + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)))))));
  Float power = {.bits = (int32_t)(((uint32_t)n.bits + 127) << 23)};
  float result = series * power.number;
  result = x < -87.3f ? 0 : result;
  return x > 88.3f ? __builtin_inff() : result;
}

/* n ln(2) + ln(m) with m near 1, and ln(m) = 2 artanh((m - 1) / (m + 1)) by its series. */
INLINE float log_(float x) {
  Float m = {x};
  int32_t n = (int32_t)((uint32_t)m.bits - 0x3f3504f3) >> 23; /* the bits of sqrt(1 / 2) */
  m.bits = (int32_t)((uint32_t)m.bits - ((uint32_t)n << 23));
  float s = (m.number - 1) / (m.number + 1), z = s * s;
  float series = 2 * s * (1 + z * (1.f / 3 + z * (1.f / 5 + z * (1.f / 7 + z * (1.f / 9)))));
  float result = series + n * LN_2_LOW + n * LN_2_HIGH;
  result = x < __builtin_inff() ? result : x;
  result = x < 0 ? __builtin_nanf("") : result;
  return x == 0 ? -__builtin_inff() : result;
}

/* The second term gives back what rounding took from 1 + x. */
INLINE float log1p_(float x) {
  float sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return log_(sum) + (lost == lost ? lost : 0);
}

INLINE float sigmoid_(float x) { return 1 / (1 + exp_(-x)); }

/* Near 0 the difference would lose its digits, so the series serves there. */
INLINE float tanh_(float x) {
  float z = x * x, far = 1 - 2 / (1 + exp_(2 * x));
  float near = x * (1 + z * (-1.f / 3 + z * (2.f / 15 + z * (-17.f / 315 + z * (62.f / 2835)))));
  return z < 0.0625f ? near : far;
}

/* An index must not reach outside its tensor. One that would is noted, and raised later. */
INLINE int64_t within(int64_t index, int64_t size, int64_t *outside) {
  index = index < 0 ? index + size : index;
  if ((uint64_t)index < (uint64_t)size) return index;
  *outside = 1;
  return 0;
}
