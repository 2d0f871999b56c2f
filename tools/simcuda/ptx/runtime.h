// What the runtime shares with the C of each instruction. kernel.py mirrors `Launch`.
#include <stdint.h>

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;

enum { LANES = 32 };
#define ALL_LANES 0xFFFFFFFFu

// A register, as each lane of a warp holds it. Constants and special registers are rows too.
typedef u64 Row[LANES];

typedef enum { NO_FAULT, OUT_OF_BOUNDS, MISALIGNED, DIVERGED, TRAPPED } Fault;

typedef struct {
  u64 start, end;
} Span;

typedef struct {
  u32 grid[3], warps, shared_bytes, span_count;
  const Span* spans;  // The tensors passed: all the global memory that the kernel may touch.
  const u64* parameters;
  u8* shared;
  u32 reversed;  // Whether the last program and warp run first.
  // Results.
  u32 fault, fault_line, fault_program;
  u64 instructions, longest_program;
} Launch;

// Does one instruction in the `lanes` of a warp. `operands` has the row of each operand.
typedef void Operation(Launch* launch, Row* rows, const int* operands, u32 lanes);
