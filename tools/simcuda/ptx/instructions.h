// What the C in instructions.py may use.
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "runtime.h"

// Operand n, in this lane or in another. Vectors and addresses are spread out: [a+4] is two operands.
#define OPERAND_IN(n, lane) rows[operands[n]][lane]
#define OPERAND(n) OPERAND_IN(n, lane)

// The first loop is the usual case, and the compiler can vectorise it.
#define EACH_LANE(...)                                                             \
  if (lanes == ALL_LANES) {                                                        \
    _Pragma("GCC ivdep") for (int lane = 0; lane < LANES; lane++) { __VA_ARGS__; } \
  } else {                                                                         \
    for (int lane = 0; lane < LANES; lane++) {                                     \
      if (lanes >> lane & 1) {                                                     \
        __VA_ARGS__;                                                               \
      }                                                                            \
    }                                                                              \
  }

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

// ---- For each PTX type T, read_T gives the value in a register's bits, and write_T gives the bits of a value.

#define INTEGER_TYPE(name, type)                            \
  static inline type read_##name(u64 bits) { return bits; } \
  static inline u64 write_##name(type value) { return value; }
#define INTEGER_TYPES(width)       \
  INTEGER_TYPE(b##width, u##width) \
  INTEGER_TYPE(u##width, u##width) \
  INTEGER_TYPE(s##width, s##width)

INTEGER_TYPES(8)
INTEGER_TYPES(16)
INTEGER_TYPES(32)
INTEGER_TYPES(64)
INTEGER_TYPE(pred, _Bool)

#define REINTERPRET(from, to, value) \
  ((union {                          \
     from given;                     \
     to wanted;                      \
   }){value}                         \
       .wanted)

static inline double read_f64(u64 bits) { return REINTERPRET(u64, double, bits); }
static inline u64 write_f64(double value) { return REINTERPRET(double, u64, value); }
static inline float read_f32(u64 bits) { return REINTERPRET(u32, float, bits); }
static inline u64 write_f32(float value) { return REINTERPRET(float, u32, value); }
static inline float read_bf16(u64 bits) { return read_f32(bits << 16); }
static inline float read_tf32(u64 bits) { return read_f32(bits & 0xFFFFE000); }
static inline u64 write_tf32(float value) { return (write_f32(value) + (isfinite(value) ? 0x1000 : 0)) & 0xFFFFE000; }

static inline float read_f16(u64 bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                     : exponent     ? read_f32((exponent + 112) << 23 | fraction << 13)
                                    : fraction * 0x1p-24f;
  return bits & 0x8000 ? -size : size;
}

// Rounds to a 16-bit float in the current rounding mode.
static inline u64 narrow(double value, int fraction_bits, int least_exponent) {
  const u64 sign = signbit(value) ? 0x8000 : 0, infinity = 0x7FFF >> fraction_bits << fraction_bits;
  if (!isfinite(value)) return isnan(value) ? 0x7FFF : sign | infinity;
  const int exponent = MAX((int)(write_f64(value) >> 52 & 2047) - 1023, least_exponent);
  const double steps = fabs(rint(value * read_f64((u64)(1023 + fraction_bits - exponent) << 52)));
  const u64 size = ((u64)(exponent - least_exponent) << fraction_bits) + (u64)steps;
  if (size < infinity) return sign | size;
  const int mode = fegetround(), outward = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
  return sign | (outward ? infinity : infinity - 1);
}

static inline u64 write_f16(double value) { return narrow(value, 10, -14); }
static inline u64 write_bf16(double value) { return narrow(value, 7, -126); }

// ---- Arithmetic that C lacks.

static inline float flush_to_zero(float value) { return fabsf(value) < FLT_MIN ? copysignf(0, value) : value; }

static inline double xor_sign(double a, double b) { return copysign(1, a) * copysign(1, b); }

// NaN gives 0.
static inline long double clamp(long double value, long double low, long double high) {
  return value != value ? 0 : MIN(MAX(value, low), high);
}

static inline u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

static inline u64 extract_bits(u64 bits, u32 start, u32 count, u32 width, int is_signed) {
  const u32 inside = start < width ? MIN(count, width - start) : 0;
  const u64 field = inside ? bits >> start & low_bits(inside) : 0;
  const int is_negative = is_signed && count && bits >> MIN(start + count - 1, width - 1) & 1;
  return is_negative ? field | ~low_bits(inside) : field;
}

static inline u64 insert_bits(u64 field, u64 bits, u32 start, u32 count) {
  if (start >= 64) return bits;
  const u64 mask = low_bits(count) << start;
  return (bits & ~mask) | (field << start & mask);
}

static inline u64 reverse_bits(u64 bits, int width) {
  u64 reversed = 0;
  for (int bit = 0; bit < width; bit++) reversed |= (bits >> bit & 1) << (width - 1 - bit);
  return reversed;
}

// Each bit of the result is the entry of the truth table for those bits of a, b and c.
static inline u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int entry = 0; entry < 8; entry++) {
    if (table >> entry & 1) result |= (entry & 4 ? a : ~a) & (entry & 2 ? b : ~b) & (entry & 1 ? c : ~c);
  }
  return result;
}

// Each nibble of `choices` picks one of the eight bytes, or with its high bit set, that byte's sign.
static inline u32 permute_bytes(u32 low, u32 high, u32 choices) {
  u32 result = 0;
  for (int place = 0; place < 4; place++) {
    const int choice = choices >> 4 * place & 15;
    const s8 byte = ((u64)high << 32 | low) >> 8 * (choice & 7);
    result |= (u32)(u8)(choice & 8 ? byte >> 7 : byte) << 8 * place;
  }
  return result;
}

// ---- Memory. After a fault, an access goes to a harmless place until the instruction ends.

static inline u8* refuse(Launch* launch, Fault fault) {
  static u8 harmless[64];
  launch->fault = fault;
  return harmless;
}

static inline u8* global_memory(Launch* launch, u64 address, u32 bytes) {
  if (address % bytes) return refuse(launch, MISALIGNED);
  for (const Span* span = launch->spans; span < launch->spans + launch->span_count; span++) {
    if (span->start <= address && address < span->end && bytes <= span->end - address) return (u8*)address;
  }
  return refuse(launch, OUT_OF_BOUNDS);
}

static inline u8* shared_memory(Launch* launch, u32 address, u32 bytes) {
  if (address % bytes) return refuse(launch, MISALIGNED);
  return (u64)address + bytes <= launch->shared_bytes ? launch->shared + address : refuse(launch, OUT_OF_BOUNDS);
}

static inline u8* param_memory(Launch* launch, u64 address, u32 bytes) { return (u8*)launch->parameters + address; }

static inline u64 load(const u8* from, int bytes) {
  u64 bits = 0;
  memcpy(&bits, from, bytes);
  return bits;
}

static inline void store(u8* to, int bytes, u64 bits) { memcpy(to, &bits, bytes); }
